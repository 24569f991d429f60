"""Makes a failing program smaller for as long as it fails in the same way."""

from dataclasses import replace

from tests.fuzz_programs.program import Input


def _simpler(program):
    """Programs that are one step simpler, the largest steps first."""
    for name in program.results if len(program.results) > 1 else ():
        yield replace(program, results=(name,))
    for name in program.results if len(program.results) > 2 else ():
        yield replace(program, results=tuple(other for other in program.results if other != name))
    for scope in dict.fromkeys(scope for s in program.statements for scope in s.scopes):
        statements = (s._replace(scopes=tuple(own for own in s.scopes if own != scope)) for s in program.statements)
        yield replace(program, statements=tuple(statements))
    types = {x.name: (x.shape, x.dtype) for x in (*program.inputs, *program.statements)}
    for statement in reversed(program.statements):
        if statement.name not in program.results:
            argument = Input(f"x{1000 + int(statement.name[1:])}", statement.shape, statement.dtype, 0.9)
            yield replace(program.renamed(statement.name, argument.name), inputs=(*program.inputs, argument))
        for operand in statement.operands:
            if types[operand] == types[statement.name] or (statement.name in program.results and operand[0] == "v"):
                yield program.renamed(statement.name, operand)


def shrink(program, fails):
    while smaller := next(filter(fails, (candidate.pruned() for candidate in _simpler(program))), None):
        program = smaller
    return program
