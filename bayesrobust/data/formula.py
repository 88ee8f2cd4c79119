"""Parse model formulas, reject common mistakes, and check that they are safe to evaluate."""

import ast
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache

from formulaic import Formula
from formulaic.errors import FormulaicError
from formulaic.parser.algos.tokenize import tokenize

from bayesrobust.data.expression import MAX_COLUMNS, Expression
from bayesrobust.data.foreign_syntax import FUNCTION_REMEDIES
from bayesrobust.data.safety import require_safe_expression
from bayesrobust.data.smooth_formula import SmoothFormula
from bayesrobust.errors import InputError

# A term is a product of factors. The intercept is the empty product.
type FormulaTerm = tuple[Expression, ...]
# A factor, or the text of an operator, bracket or number.
type _Token = Expression | str


@dataclass(frozen=True)
class GroupFormula:
    """A group term ``(terms | factor)``. A factor ``a:b`` has one level per combination."""

    factor: FormulaTerm
    terms: tuple[FormulaTerm, ...]
    is_correlated: bool

    @property
    def key(self) -> tuple[object, ...]:
        """A value that is equal for all spellings of this term."""
        labels = ([factor.label for factor in term] for term in (self.factor, *self.terms))
        return *labels, self.is_correlated


@dataclass(frozen=True)
class ParsedFormula:
    """A formula's response, if it has one, and its terms in model-matrix order."""

    response: Expression | None
    terms: tuple[FormulaTerm, ...]
    groups: tuple[GroupFormula, ...] = ()
    smooths: tuple[SmoothFormula, ...] = ()
    offsets: tuple[Expression, ...] = ()

    @property
    def factors(self) -> list[Expression]:
        """The distinct factors of the right-hand side, excluding grouping factors."""
        slopes = (term for group in self.groups for term in group.terms)
        smooths = (smooth.factors for smooth in self.smooths)
        return collect_factors([*self.terms, *slopes, *smooths, self.offsets])

    @property
    def group_factors(self) -> list[Expression]:
        return collect_factors(group.factor for group in self.groups)


def collect_factors(terms: Iterable[FormulaTerm]) -> list[Expression]:
    return list({factor.label: factor for term in terms for factor in term}.values())


def parse_formula(
    formula: str, columns: Collection[str], context_names: Collection[str] = ()
) -> ParsedFormula:
    """Parse `formula`, expanding ``.`` to `columns` except the response, groups and offsets.

    A name in `context_names` shadows the built-in ``s`` or ``offset``.
    """
    has_dot = "." in _tokenize_formula(_require_text(formula))
    return _parse_formula_cached(
        formula, tuple(columns) if has_dot else (), _get_special_names(context_names)
    )


def require_safe_formula(
    formula: str, allowed: Collection[str] = (), columns: Collection[str] = ()
) -> None:
    """Apply `require_safe_expression` to every factor of a one- or two-sided `formula`."""
    special_names = _get_special_names(allowed)
    for token in _tokenize_formula(_require_text(formula)):
        if isinstance(token, Expression):
            special_term = _parse_special_call(token, special_names)
            for factor in special_term.factors if special_term else [token]:
                require_safe_expression(factor.tree, allowed, columns)


def _get_special_names(context_names: Collection[str]) -> tuple[str, ...]:
    return tuple(name for name in ("s", "offset") if name not in context_names)


def _require_text(formula: str) -> str:
    if not isinstance(formula, str):
        raise InputError(f"A formula must be text such as 'y ~ x', not {type(formula).__name__}.")
    return formula


def _create_syntax_error(formula: str, error: Exception) -> InputError:
    # Keep formulaic's first line only: the others repeat the formula with ANSI escape codes.
    reason = re.sub(r"`?\bfactor\d+`?", "a name", str(error).partition("\n")[0])
    return InputError(
        f"Cannot read the formula {formula!r}: {reason} "
        "A name with spaces or symbols needs backticks, as in y ~ `my column`."
    )


@lru_cache(maxsize=256)
def _tokenize_formula(formula: str) -> tuple[_Token, ...]:
    tokens: list[_Token] = []
    try:
        for token in tokenize(formula):
            kind = token.kind and token.kind.value
            if kind == "name":
                tokens.append(Expression.from_column(token.token))
            elif kind == "python":
                tokens.append(Expression.from_source(token.token))
            elif kind == "operator" and token.token == "in":
                tokens.append(":")  # R's x %in% f, to which formulaic would add the term f
            elif kind == "operator":
                tokens.extend(filter(None, re.split("(~)", token.token)))
            else:
                tokens.append(token.token)
    except (FormulaicError, RecursionError) as error:
        raise _create_syntax_error(formula, error) from error
    return tuple(tokens)


@lru_cache(maxsize=256)
def _parse_formula_cached(
    formula: str, columns: tuple[str, ...], special_names: tuple[str, ...]
) -> ParsedFormula:
    tokens = _tokenize_formula(formula)
    if tokens.count("~") != 1 or tokens[-1] == "~":
        raise InputError(f"The formula {formula!r} needs one ~ with terms after it, as in 'y ~ x'.")
    tilde_index = tokens.index("~")
    left = [token for token in tokens[:tilde_index] if token not in ("(", ")")]
    response = left[0] if len(left) == 1 and isinstance(left[0], Expression) else None
    if left and response is None:
        raise _create_response_error(formula, left)
    right, special_terms = _extract_special_terms(formula, tokens[tilde_index + 1 :], special_names)
    _reject_arithmetic(formula, right)
    excluded_factors = [response] if response else []
    for part in special_terms.values():
        excluded_factors += [*part.group_factors, *part.offsets]
    excluded_names = {name for factor in excluded_factors for name, _ in factor.iter_names()}
    dot_factors = [Expression.from_column(name) for name in columns if name not in excluded_names]
    if len(dot_factors) > MAX_COLUMNS:
        raise InputError(
            f"'.' expands to {len(dot_factors):,} columns; the limit is {MAX_COLUMNS:,}."
        )
    terms: list[FormulaTerm] = []
    retained_labels = set()
    for term in _expand_terms(formula, right, dot_factors):
        matched = [special_terms[factor.label] for factor in term if factor.label in special_terms]
        if not matched:
            terms.append(term)
        elif len(term) == 1:
            terms += matched[0].terms
            retained_labels.add(term[0].label)
        else:
            raise InputError(
                f"In the formula {formula!r}, groups, s() and offset() can only be added with +. "
                "They cannot appear in interactions. For a smooth in each level, write s(x, by=g)."
            )
    if any(part.offsets and label not in retained_labels for label, part in special_terms.items()):
        raise InputError(
            f"In the formula {formula!r}, - removes a term. To subtract z, add offset(-z)."
        )
    retained = [part for label, part in special_terms.items() if label in retained_labels]
    smooths = {smooth.key: smooth for part in retained for smooth in part.smooths}
    return ParsedFormula(
        response,
        _deduplicate_terms(terms),
        tuple(group for part in retained for group in part.groups),
        tuple(smooths.values()),
        tuple(offset for part in retained for offset in part.offsets),
    )


def _deduplicate_terms(terms: Iterable[FormulaTerm]) -> tuple[FormulaTerm, ...]:
    """Drop repeated terms, and sort by degree, which formulaic's rank reduction assumes."""
    unique_terms = {frozenset(factor.label for factor in term): term for term in terms}
    return tuple(sorted(unique_terms.values(), key=len))


def _create_response_error(formula: str, tokens: Iterable[_Token]) -> InputError:
    names = (token.function_name for token in tokens if isinstance(token, Expression))
    remedy = " ".join(FUNCTION_REMEDIES[name] for name in names if name in FUNCTION_REMEDIES) or (
        "Put arithmetic inside I(), as in I(y - z) or I(y**2), and backticks around a name with "
        "spaces."
    )
    return InputError(f"The formula {formula!r} must have one response. {remedy}")


def _extract_special_terms(
    formula: str, tokens: tuple[_Token, ...], special_names: tuple[str, ...]
) -> tuple[tuple[_Token, ...], dict[str, ParsedFormula]]:
    """Extract the group terms, smooths and offsets, which formulaic does not parse.

    Return the tokens, in which each is a single placeholder factor, and the parsed terms keyed by
    placeholder label.
    """
    remaining: list[_Token] = []
    special_terms: dict[str, ParsedFormula] = {}
    open_parentheses: list[int] = []
    for token in tokens:
        remaining.append(token)
        if token == "(":
            open_parentheses.append(len(remaining) - 1)
        elif (
            token == ")"
            and open_parentheses
            and {"|", "||"} & set(remaining[(start := open_parentheses.pop()) :])
        ):
            groups = tuple(_parse_group_term(formula, tuple(remaining[start + 1 : -1])))
            # Equal terms get equal labels, so that - removes one.
            label = f"\0{[group.key for group in groups]}"
            special_terms[label] = ParsedFormula(None, (), groups)
            remaining[start:] = [Expression.from_column(label)]
        elif isinstance(token, Expression) and (part := _parse_special_call(token, special_names)):
            special_terms[token.label] = part
    return tuple(remaining), special_terms


def _parse_group_term(formula: str, tokens: tuple[_Token, ...]) -> Iterator[GroupFormula]:
    bar_index = next(position for position, token in enumerate(tokens) if token in ("|", "||"))
    sides = tokens[:bar_index], tokens[bar_index + 1 :]
    for side in sides:
        _reject_arithmetic(formula, side)
    terms, factors = (_expand_terms(formula, side, []) if side else () for side in sides)
    group_columns = [factor for term in factors for factor in term]
    if not (
        terms
        and group_columns
        and all(isinstance(factor.tree, ast.Name) for factor in group_columns)
    ):
        raise InputError(
            f"In the formula {formula!r}, a group term needs effects before its | and columns "
            "after it, as in (1 | g), (x | g) or (1 | a/b)."
        )
    return (GroupFormula(factor, terms, tokens[bar_index] == "|") for factor in factors if factor)


def _parse_special_call(factor: Expression, special_names: tuple[str, ...]) -> ParsedFormula | None:
    """Parse `factor` if it is a call to ``s`` or ``offset``; otherwise return None."""
    if factor.function_name not in special_names:
        return None
    if factor.function_name == "s":
        smooth = SmoothFormula.from_call(factor)
        return ParsedFormula(None, smooth.unpenalized_terms, smooths=(smooth,))
    if list(arguments := factor.get_arguments()) != [0]:
        raise InputError(f"Cannot read {factor.label}. Write offset(x), with one argument.")
    return ParsedFormula(None, (), offsets=(arguments[0],))


def _expand_terms(
    formula: str, tokens: tuple[_Token, ...], dot_factors: list[Expression]
) -> tuple[FormulaTerm, ...]:
    """Expand `tokens` to terms with formulaic, passing it an alias for each factor."""
    aliases: dict[str, str] = {}
    factors: dict[str, Expression] = {}

    def format_token(token: _Token) -> str:
        if isinstance(token, Expression):
            alias = aliases.setdefault(token.label, f"factor{len(aliases)}")
            factors[alias] = token
            return alias
        return f"({' + '.join(map(format_token, dot_factors)) or 1})" if token == "." else token

    try:
        terms = Formula(" ".join(map(format_token, tokens)))
    except (FormulaicError, RecursionError) as error:
        raise _create_syntax_error(formula, error) from error
    return tuple(
        tuple(factors[factor.expr] for factor in term.factors if factor.expr != "1")
        for term in terms
    )


def _reject_arithmetic(formula: str, tokens: tuple[_Token, ...]) -> None:
    """Raise for syntax such as ``x**2`` or ``2*x``, which is not arithmetic in a formula."""
    open_parentheses: list[int] = []
    operand: tuple[_Token, ...] = ()
    previous: _Token = ""
    for position, token in enumerate(tokens):
        if isinstance(token, Expression) or token == ".":
            operand = (token,)
        elif token == "(":
            open_parentheses.append(position)
        elif token == ")" and open_parentheses:
            operand = tokens[open_parentheses.pop() + 1 : position]
        elif "|" in token:
            raise InputError(
                f"The formula {formula!r} has an unexpected |. Put each group term in "
                "parentheses, as in y ~ x + (1 | g)."
            )
        elif token.startswith(("**", "^")):
            names = [part.label for part in operand if isinstance(part, Expression)]
            if "." not in operand and (len(names) < 2 or "+" not in operand):
                name = names[0] if len(operand) == len(names) == 1 else "x"
                raise InputError(
                    f"In the formula {formula!r}, ** and ^ form interactions, not powers. "
                    f"For a power write I({name}**2)."
                )
        elif token not in ("0", "1") and token[0] not in "+-*/:)" and previous not in ("**", "^"):
            raise InputError(
                f"The formula {formula!r} has an unexpected {token}. Put arithmetic inside I(), "
                "as in I(2*x), and backticks around a name with spaces or symbols."
            )
        previous = token
