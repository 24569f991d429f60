"""benchdnn's notation for a convolution, and `jdnn bench` on it."""

import json

import pytest

from jdnn.cli import main
from jdnn.cli.layers import convolution_layer
from tests.support.programs import partly_slow


@pytest.mark.parametrize(
    "text, src, weights, dst, padding",
    [
        ('g2mb3_ic4ih8_oc6oh4_kh3sh2n"a name"', (3, 4, 8, 8), (6, 2, 3, 3), (3, 6, 4, 4), ((0, 1), (0, 1))),
        ("ic4iw9oc5kw3dw1pw2", (2, 4, 9), (5, 4, 3), (2, 5, 9), ((2, 2),)),
        ("ic1id4oc1od2kd1sd2pd0", (2, 1, 4, 4, 4), (1, 1, 1, 1, 1), (2, 1, 2, 2, 2), ((0, 0),) * 3),
    ],
)
def test_what_is_left_out_follows(text, src, weights, dst, padding):
    layer = convolution_layer(text)
    assert (layer.src, layer.weights, layer.dst, layer.options["padding"]) == (src, weights, dst, padding)


@pytest.mark.parametrize(
    "text, message",
    [
        ("kh3?", "notation"),
        ("ic4oc4kh3", "must give ih"),
        ("g3ic4ih5oc6kh3", "g must divide"),
        ("ic1ih5oc1kh3sh0", "sh must be positive"),
    ],
)
def test_error(text, message):
    with pytest.raises(ValueError, match=message):
        convolution_layer(text)


@pytest.mark.parametrize("algorithm", partly_slow(["max", "avg_np"], ["max"]))
def test_bench_pooling(algorithm, capsys):
    main(["bench", "ic8iw300kw3sw2pw1", f"--pool={algorithm}", "--stag=nwc", "--dir=BWD_D", "--seconds=0.01", "--json"])
    report = json.loads(capsys.readouterr().out)
    assert report["decisions"][-1]["operation"] == f"{algorithm[:3]}_pool_backward" and report["error"] < 1e-6


@pytest.mark.parametrize("direction", partly_slow(["FWD_D", "BWD_D", "BWD_W"], ["BWD_W"]))
def test_bench(direction, capsys):
    main(["bench", "g2ic8iw20oc16kw3pw1", f"--dir={direction}", "--seconds=0.01", "--json"])
    report = json.loads(capsys.readouterr().out)
    assert report["decisions"][0]["operation"].startswith("convolution") and report["error"] < 1e-2
