"""C++ for an expression over local sizes."""

from __future__ import annotations

from collections.abc import Callable

import sympy

_INFIX = {
    **{"Add": "+", "Mul": "*", "And": "&&", "Or": "||", "Equality": "==", "Unequality": "!="},
    **{"LessThan": "<=", "StrictLessThan": "<", "GreaterThan": ">=", "StrictGreaterThan": ">"},
}
_OF_TWO = {
    **dict.fromkeys(("FloorDiv", "CleanDiv"), "floored_quotient<long>({0}, {1} ?: 1)"),
    **dict.fromkeys(("Mod", "PythonMod"), "floored_rest<long>({0}, {1} ?: 1)"),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), "((double){0} / {1})"),
    "FloatPow": "__builtin_pow({0}, {1})",
}
_OF_ONE = {
    **dict.fromkeys(("floor", "FloorToInt"), "(long)__builtin_floor({0})"),
    **dict.fromkeys(("ceiling", "CeilToInt"), "(long)__builtin_ceil({0})"),
    **{"Not": "!{0}", "ToFloat": "(double){0}", "TruncToInt": "(long){0}", "Identity": "{0}"},
    **{"OpaqueUnaryFn_sqrt": "__builtin_sqrt({0})", "Tuple": "bits<long>((double){0})"},
}


class Unwritable(Exception):
    """There is no C++ for this function of sizes."""


def written(expression: sympy.Basic, known: Callable[[sympy.Basic], str | None]) -> str:
    """`known` gives the text for a part that needs no computing."""
    if (text := known(expression)) is not None:
        return text
    name = type(expression).__name__
    if name == "Piecewise":
        pairs = [(written(condition, known), written(value, known)) for value, condition in expression.args]
        return f"({''.join(f'{condition} ? {value} : ' for condition, value in pairs)}0)"
    parts = [written(part, known) for part in expression.args]
    if name in _INFIX:
        return f"({f' {_INFIX[name]} '.join(parts)})"
    if name in ("Max", "Min"):
        function = f"{'greater' if name == 'Max' else 'lesser'}<{'long' if expression.is_integer else 'double'}>"
        return "".join(f"{function}({part}, " for part in parts[:-1]) + parts[-1] + ")" * (len(parts) - 1)
    if name in ("Pow", "PowByNatural") and expression.args[1].is_Integer and expression.args[1] != 0:
        power = int(expression.args[1])
        return f"({'1.0 / ' * (power < 0)}({' * '.join(parts[:1] * abs(power))}))"
    if (template := _OF_TWO.get(name) or _OF_ONE.get(name)) is None:
        raise Unwritable(name)
    return template.format(*parts)
