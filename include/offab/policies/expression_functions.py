"""The DuckDB functions that a score expression may call, by the name in DuckDB's syntax tree.

Each one is deterministic, reads no clock or setting, and returns a value whose size is bounded by
the size of its arguments.
"""


def _parse_names(names: str) -> frozenset[str]:
    return frozenset(names.split())


POWER_OPERATORS = _parse_names("** ^")
# These return NaN for a NaN argument, and some also for others, as in 0 / 0 or sqrt(-1).
NAN_PROPAGATING_FUNCTIONS = POWER_OPERATORS | _parse_names(
    """
    + - * / // % @ abs acos acosh asin asinh atan atan2 atanh cbrt ceil ceiling cos cosh cot degrees
    exp fdiv floor fmod gamma lgamma ln log log10 log2 mod pow power radians round round_even sin
    sinh sqrt tan tanh trunc
    """
)
_OTHER_SCALAR_FUNCTIONS = _parse_names(
    """
    & | ~ << >> bit_count xor sign pi greatest least if ifnull nullif isfinite isinf isnan hash
    md5_number_lower md5_number_upper list_value list_contains list_position list_extract
    array_contains array_position list_has list_has_any list_has_all map
    """
)
_TEXT_FUNCTIONS = _parse_names(
    """
    || ~~ !~~ ~~* !~~* ~~~ ^@ like_escape not_like_escape ilike_escape not_ilike_escape ascii concat
    contains starts_with ends_with prefix suffix instr position strpos left right len length strlen
    char_length lower upper lcase ucase trim ltrim rtrim substr substring split_part string_split
    strip_accents regexp_matches regexp_full_match regexp_extract levenshtein jaccard
    jaro_winkler_similarity md5 reverse translate split str_split
    """
)
_TIME_FUNCTIONS = _parse_names(
    """
    year quarter month week weekofyear day dayofmonth dayofweek weekday isodow dayofyear hour minute
    second dayname monthname last_day epoch epoch_ms epoch_us date_add date_diff datediff date_part
    datepart date_sub datesub date_trunc datetrunc time_bucket timezone make_date make_time
    make_timestamp strftime strptime try_strptime to_timestamp to_years to_quarters to_months
    to_weeks to_days to_hours to_minutes to_seconds to_milliseconds to_microseconds
    """
)
_WINDOW_FUNCTIONS = _parse_names(
    """
    row_number rank dense_rank percent_rank cume_dist ntile lag lead first last first_value
    last_value nth_value count count_star count_if sum product avg mean geomean min max arg_min
    arg_max min_by max_by median mad quantile_cont quantile_disc stddev stddev_pop stddev_samp
    quantile variance var_pop var_samp bool_and bool_or
    """
)
ALLOWED_FUNCTIONS = (
    NAN_PROPAGATING_FUNCTIONS
    | _OTHER_SCALAR_FUNCTIONS
    | _TEXT_FUNCTIONS
    | _TIME_FUNCTIONS
    | _WINDOW_FUNCTIONS
)
