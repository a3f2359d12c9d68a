"""What R's formulas have and ours do not, each with what to write instead."""

SIGNS = {
    "!": 'For "not" write I(x == 0), I(x != "a") or I(~(x > 3)).',
    "%in%": 'Write I(x.isin(["a", "b"])). For nested terms write a / b.',
    "%%": "For a remainder write I(x % 2).",
    "%/%": "For whole division write I(x // 2).",
    "&&": "Write &, with each comparison in parentheses, as in I((age > 30) & (bmi > 25)).",
    "||": "Write |, with each comparison in parentheses. For groups of rows write C(site), or pass cluster=.",
}

_NUMERIC = (
    "A number or a boolean needs no conversion, and I(1 * (x > 3)) is 0 or 1. Convert text with pd.to_numeric, and "
    "give levels their numbers with .map(), in the data."
)
FUNCTIONS = {
    "offset": (
        'For a rate, leave it out and pass the time itself, not its log: effect("events", person_time="years"). '
        "A treatment model takes no offset."
    ),
    "relevel": 'Write C(x, Treatment("b")) to make "b" the reference.',
    "cut": "Write pd.cut(x, [0, 18, 65, np.inf]), which is closed on the right as in R.",
    **dict.fromkeys(["as.numeric", "as.integer", "as.double"], _NUMERIC),
    "as.character": "Write C(x) for a level for each value.",
    "is.na": 'Pass missing="indicator" to keep the rows with gaps, and flag them.',
}

BAR = (
    "A formula has no random effects, and no | before fixed effects. Write C(site) for a term for each site, and pass "
    'cluster="site" for errors that allow for it. For "or" write I(a | b).'
)
