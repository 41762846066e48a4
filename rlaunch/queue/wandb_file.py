"""A Weights & Biases sweep file, as a command with placeholders and a distribution for each.

The script gets its parameters as it would from `wandb agent`: in its arguments, and in `wandb.config`.
"""

import json
import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import yaml
from msgspec import Meta, Struct
from msgspec.structs import replace
from yaml import MappingNode

from rlaunch.common.errors import UserError, suggest
from rlaunch.config import document
from rlaunch.config.placeholders import escape
from rlaunch.config.schema import Profile
from rlaunch.queue.search import Distribution, Shape, checked

PARAMETERS = "_wandb_parameters"
DEFAULT_COMMAND = ["${env}", "${interpreter}", "${program}", "${args}"]
CONFIG_FILE, JSON_FILE = "{run_dir}/sweep-config.yaml", "{run_dir}/sweep-config.json"
# Writes its first argument into the file that its second names, and becomes the rest.
_WRITE_AND_RUN = ["sh", "-c", 'printf %s "$1" > "$2" && shift 2 && exec "$@"', "sh"]
_WORDS = {
    "args": ["--{name}={value}"],
    "args_no_boolean_flags": ["--{name}={value}"],
    "args_no_hyphens": ["{name}={value}"],
    "args_no_equals": ["--{name}", "{value}"],
    "args_append_hydra": ["+{name}={value}"],
    "args_override_hydra": ["++{name}={value}"],
}
_MACROS = [*_WORDS, "args_json", "args_json_file", "env", "interpreter", "program"]
_SHAPES: dict[str, Shape] = {
    "int_uniform": "int",
    "uniform": "uniform",
    **dict.fromkeys(("log_uniform", "log_uniform_values", "inv_log_uniform", "inv_log_uniform_values"), "loguniform"),
    "normal": "normal",
    "log_normal": "lognormal",
    "beta": "beta",
}

Count = Annotated[int, Meta(ge=1, le=10**9)]
Positive = Annotated[float, Meta(gt=0, le=1e300)]


class Metric(Struct):
    name: str
    goal: Literal["minimize", "maximize"] = "minimize"
    target: float | None = None


class EarlyTerminate(Struct):
    type: Literal["hyperband"]
    min_iter: Count | None = None
    max_iter: Count | None = None
    s: Annotated[int, Meta(ge=1, le=100)] | None = None
    eta: Annotated[float, Meta(gt=1, le=1000)] = 3

    def bands(self) -> tuple[int, ...]:
        if self.max_iter and self.s:
            counts = [self.max_iter / self.eta**power for power in range(1, self.s + 1)]
        else:
            counts = [(self.min_iter or 0) * self.eta**power for power in range(100)]
        return tuple(sorted({int(count) for count in counts if 1 <= count <= (self.max_iter or 100_000)}))


class Spec(Struct, forbid_unknown_fields=True):
    value: Any = msgspec.UNSET
    values: Annotated[list[Any], Meta(min_length=1)] | None = None
    probabilities: list[Annotated[float, Meta(ge=0, le=1e9)]] | None = None
    distribution: str | None = None
    min: int | float | None = None
    max: int | float | None = None
    q: Count | Positive = 1
    mu: Annotated[float, Meta(ge=-1e300, le=1e300)] = 0
    sigma: Positive = 1
    a: Positive = 1
    b: Positive = 1
    parameters: "dict[str, Spec] | None" = None


class File(Struct):
    method: Literal["grid", "random", "bayes"]
    parameters: Annotated[dict[str, Spec], Meta(min_length=1)]
    program: str | None = None
    command: list[Any] | None = None
    metric: Metric | None = None
    early_terminate: EarlyTerminate | None = None
    run_cap: Count | None = None
    project: str | None = None
    entity: str | None = None


class Parameter(Struct, frozen=True, array_like=True):
    path: list[str]  # several names, for one that is nested
    var: str
    listed: dict[str, Any] = {}  # the values that the file lists, by their text. Any other is a number


class Translated(Struct, frozen=True):
    file: File
    command: list[str]
    environ: dict[str, str]
    parameters: list[Parameter]
    space: dict[str, Distribution]


def is_sweep_file(root: MappingNode) -> bool:
    keys = {str(key.value) for key, _ in root.value}
    return "parameters" in keys and bool(keys & {"method", "program"})


def _var(*path: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.-]", "_", re.sub(r"^[^A-Za-z]+", "", ".".join(path)) or f"p{'.'.join(path)}")


def _leaves(specs: Mapping[str, Spec], *above: str) -> Iterator[tuple[list[str], Spec]]:
    for name, spec in sorted(specs.items()):
        yield from _leaves(spec.parameters, *above, name) if spec.parameters else [([*above, name], spec)]


def _range(spec: Spec, where: str) -> Distribution:
    are_whole = isinstance(spec.min, int) and isinstance(spec.max, int)
    kind = spec.distribution or ("int_uniform" if are_whole else "uniform")
    step, kind = spec.q if kind.startswith("q_") else None, kind.removeprefix("q_")
    if (shape := _SHAPES.get(kind)) is None:
        advice = "Give it `values`." if kind in ("categorical", "constant") else suggest(kind, _SHAPES)
        raise UserError(f"{where}: it cannot be drawn from the distribution '{spec.distribution}'. {advice}")
    if shape in ("normal", "lognormal", "beta"):
        first, second = (spec.a, spec.b) if shape == "beta" else (spec.mu, spec.sigma)
        if shape == "lognormal" and first + 6 * second > 700:
            raise UserError(f"{where}: `mu` and `sigma` are those of the logarithm, and are too large.")
        return Distribution(shape, first, second, step=step)
    if spec.min is None or spec.max is None:
        raise UserError(f"{where}: give it `value`, `values`, or both `min` and `max`.")
    low, high = float(spec.min), float(spec.max)
    if kind in ("log_uniform", "inv_log_uniform"):
        if max(abs(low), abs(high)) > 700:
            raise UserError(f"{where}: {kind} takes the logarithms of its bounds. Use {kind}_values.")
        low, high = (math.exp(low), math.exp(high)) if kind == "log_uniform" else (math.exp(-high), math.exp(-low))
    return checked(Distribution(shape, low, high, step=step), where)


def _parameter(path: list[str], spec: Spec, where: str) -> tuple[Parameter, Distribution]:
    values = spec.values if spec.value is msgspec.UNSET else [spec.value]
    if values is None and spec.min is not None and spec.min == spec.max and "log" not in (spec.distribution or ""):
        values = [spec.min]
    if values is None:
        return Parameter(path, _var(*path)), _range(spec, where)
    listed, weights = {str(value): value for value in values}, tuple(spec.probabilities or ())
    if weights and (len(weights) != len(listed) or not sum(weights)):
        raise UserError(f"{where}: give one of `probabilities` for each of its different `values`.")
    return Parameter(path, _var(*path), listed), Distribution("choice", choices=tuple(listed), weights=weights)


def _arguments(macro: str, parameters: list[Parameter]) -> Iterator[str]:
    for name, one in {one.path[0]: one for one in parameters}.items():
        if (
            macro == "args_no_boolean_flags"
            and any(isinstance(value, bool) for value in one.listed.values())
            and not one.path[1:]
        ):
            yield f"{{vars._flag.{one.var}}}"
        else:
            value = f"{{vars._group.{_var(name)}}}" if one.path[1:] else f"{{vars.{one.var}}}"
            yield from (word.format(name=escape(name), value=value) for word in _WORDS[macro])


def _command(file: File, parameters: list[Parameter], environ: Mapping[str, str], where: str) -> Iterator[str]:
    def variable(match: re.Match[str]) -> str:
        if match[1] not in environ:
            raise UserError(f"{where}: its command uses the variable {match[1]}, which is not set. Export it.")
        return environ[match[1]]

    fixed = {"env": [], "interpreter": ["python"], "args_json": ["{vars._json}"], "args_json_file": [JSON_FILE]}
    for word in map(str, file.command or DEFAULT_COMMAND):
        macro = match[1] if (match := re.fullmatch(r"\$\{(\w+)\}", word)) else None
        if macro is None:
            yield escape(re.sub(r"\$\{envvar:(\w+)\}", variable, word))
        elif macro in _WORDS:
            yield from _arguments(macro, parameters)
        elif macro in fixed:
            yield from fixed[macro]
        elif macro != "program":
            raise UserError(f"{where}: its command has the unknown macro {word}. {suggest(macro, _MACROS)}")
        elif file.program:
            yield escape(file.program)
        else:
            raise UserError(f"{where}: it names no `program`. Add one, such as `program: train.py`.")


def translate(path: Path, root: MappingNode, environ: Mapping[str, str]) -> Translated:
    try:
        file = msgspec.convert(document.untyped(root), File)
    except msgspec.ValidationError as error:
        raise UserError(f"{path} is read as a Weights & Biases sweep. {str(error).replace('`$.', '`')}.") from None
    pairs = [_parameter(names, spec, f"{path}: {'.'.join(names)}") for names, spec in _leaves(file.parameters)]
    parameters, space = [one for one, _ in pairs], {f"vars.{one.var}": drawn for one, drawn in pairs}
    if len(space) < len(pairs):
        raise UserError(f"{path}: two parameters have names that differ only in punctuation. Rename one.")
    if file.method == "grid" and (endless := [key for key, one in space.items() if not one.all_values()]):
        raise UserError(f"{path}: a grid cannot try every value of {endless[0][5:]}. Give it `values`.")
    if file.early_terminate and not file.early_terminate.bands():
        raise UserError(f"{path}: early_terminate needs `min_iter`, or `s` and a `max_iter` of at least `eta`.")
    words = list(_command(file, parameters, environ, str(path)))
    if JSON_FILE in words:
        words = [*_WRITE_AND_RUN, "{vars._json}", JSON_FILE, *words]
    given = {"WANDB_PROJECT": file.project, "WANDB_ENTITY": file.entity, "WANDB_SWEEP_PARAM_PATH": CONFIG_FILE}
    given["WANDB_MODE"] = None if "WANDB_MODE" in environ else "offline"
    variables = {name: value for name, value in given.items() if value}
    return Translated(file, [*_WRITE_AND_RUN, "{vars._config}", CONFIG_FILE, *words], variables, parameters, space)


def derived_vars(parameters: list[Parameter], texts: Mapping[str, str]) -> dict[str, str]:
    """The other forms in which the script is given these values. Their names begin with `_`, so no table shows them."""
    config: dict[str, Any] = {}
    derived = {PARAMETERS: json.dumps(msgspec.to_builtins(parameters))}
    for one in parameters:
        group, text = config, texts[one.var]
        for name in one.path[:-1]:
            group = group.setdefault(name, {})
        group[one.path[-1]] = value = one.listed[text] if text in one.listed else _number(text)
        if any(isinstance(listed, bool) for listed in one.listed.values()):
            flag = f"--{one.path[0]}"
            derived[f"_flag.{one.var}"] = flag * value if isinstance(value, bool) else f"{flag}={text}"
    derived |= {f"_group.{_var(one.path[0])}": str(config[one.path[0]]) for one in parameters if one.path[1:]}
    as_wandb = {name: {"value": value} for name, value in config.items()}
    return derived | {
        "_json": json.dumps(config),
        "_config": yaml.safe_dump(as_wandb, default_flow_style=True, width=10**6).strip(),
    }


def _number(text: str) -> int | float | str:
    try:
        return int(text) if text.lstrip("-").isdecimal() else float(text)
    except ValueError:  # --set gave it another value
        return text


def with_derived_vars(profile: Profile) -> Profile:
    """The profile itself says what its parameters are, so a later `--set` reaches the script in every form."""
    if PARAMETERS not in profile.vars:
        return profile
    try:
        parameters = msgspec.convert(json.loads(profile.vars[PARAMETERS]), list[Parameter])
        return replace(profile, vars=profile.vars | derived_vars(parameters, profile.vars))
    except (ValueError, LookupError):
        raise UserError(
            f"vars.{PARAMETERS} was written by rlaunch and no longer fits the vars. Undo any edit."
        ) from None
