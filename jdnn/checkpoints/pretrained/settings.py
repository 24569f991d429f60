"""How a safetensors model says that it is quantized, under today's names and in lower case."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jdnn.checkpoints.pretrained.sources import read_object

_OLDER_KEYS = {
    "w_bit": "bits", "wbits": "bits", "q_group_size": "group_size", "groupsize": "group_size",
    "checkpoint_format": "format", "compression_config": "quantization_config",
}  # fmt: skip
_OLDER_METHODS = {"compressed_tensors": "compressed-tensors", "sparseml": "compressed-tensors", "fbgemm_fp8": "fp8"}
_OWN_FILES = ("quantize_config.json", "quant_config.json")


@dataclass(frozen=True)
class Settings:
    """One JSON object. Errors say that it is in the `file`."""

    file: str
    values: Mapping[str, Any]

    @staticmethod
    def of(file: str, values: Mapping[str, Any]) -> Settings:
        lowered = {key.lower(): value for key, value in values.items() if value is not None}
        return Settings(file, lowered | {new: lowered[old] for old, new in _OLDER_KEYS.items() if old in lowered})

    def get(self, key: str, kind: type, default: Any = None) -> Any:
        value = self.values.get(key, default)
        if value is not default and type(value) is not kind:
            raise ValueError(f"{key} in {self.file} must be of type {kind.__name__}, got {value!r:.80}")
        return value.lower() if isinstance(value, str) else value

    def choice(self, key: str, allowed: tuple[Any, ...], default: Any = None) -> Any:
        if (value := self.get(key, type(allowed[0]), default)) not in allowed:
            raise ValueError(f"{key} in {self.file} must be one of {', '.join(map(str, allowed))}, got {value!r:.80}")
        return value

    def group_size(self) -> int | None:
        """-1 is a whole row."""
        if (size := self.get("group_size", int)) is not None and size < 1 and size != -1:
            raise ValueError(f"group_size in {self.file} must be positive or -1, got {size}")
        return size

    def block(self, key: str) -> tuple[int, int] | None:
        """Rows by columns, as a list or as "128x128"."""
        value = self.values.get(key)
        if isinstance(value, str):
            value = [int(size) if size.isascii() and size.isdecimal() else size for size in value.lower().split("x")]
        match value:
            case None:
                return None
            case [int(rows), int(columns)] if min(rows, columns) > 0:
                return int(rows), int(columns)
        raise ValueError(f"{key} in {self.file} must be two positive sizes, got {value!r:.80}")

    def within(self, key: str) -> Settings:
        """The object under `key`, or an empty one."""
        value = self.values.get(key.lower())
        return Settings.of(self.file, value if isinstance(value, dict) else {})

    def __or__(self, other: Settings) -> Settings:
        return Settings(other.file if other.values else self.file, {**self.values, **other.values})

    @property
    def method(self) -> str | None:
        """`quant_method`, or what the other keys show where a tool wrote none."""
        if (method := self.get("quant_method", str)) is not None:
            return _OLDER_METHODS.get(method, method)
        for method, keys in (
            ("bitsandbytes", ("load_in_4bit", "load_in_8bit")),
            ("awq", ("w_bit", "zero_point")),
            ("gptq", ("desc_act", "damp_percent", "sym")),
            ("compressed-tensors", ("config_groups",)),
        ):
            if any(key in self.values for key in keys):
                return method
        if not self.values:
            return None
        return "gptq" if self.file == _OWN_FILES[0] else "mlx"


def read(folder: Path) -> Settings:
    """The quantizer's own file, and over it what config.json says."""
    present = {path.name.lower(): path for path in folder.iterdir()}
    found, config = Settings("config.json", {}), Settings("config.json", {})
    for name in (*_OWN_FILES, "config.json"):
        if name in present:
            own = Settings.of(name, read_object(present[name]))
            found, config = (found, own) if name == "config.json" else (found | own, config)
    if (mlx := config.within("quantization")).values:  # its quantization_config may be that of the model it came from
        return mlx | Settings(mlx.file, {"quant_method": "mlx"})
    return found | config.within("text_config").within("quantization_config") | config.within("quantization_config")
