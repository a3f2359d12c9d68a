"""How large a formula may be. Each limit is checked before the memory is asked for."""

from gpsvar.data.errors import InputError

MAX_COLUMNS = 50_000
MAX_BESIDE = 5_000  # columns other than the largest factor's. Their cross-products are solved as a dense matrix
MAX_DENSE = 2_000  # columns that are not sparse
MAX_CELLS = 500_000_000  # of those: 4 GB, and an analysis holds two such matrices and more
MAX_COVARIANCE = 10_000  # coefficients with a covariance matrix: 800 MB, and some tests hold several

_FEWER = "Use fewer terms or interactions, or merge the levels of its largest factors."


def check_columns(total: int, beside: int) -> None:
    if total > MAX_COLUMNS:
        raise InputError(
            f"A formula may make at most {MAX_COLUMNS:,} columns, but this one makes about {total:,}. {_FEWER}"
        )
    if beside > MAX_BESIDE:
        raise InputError(
            f"A formula may make at most {MAX_BESIDE:,} columns besides those of its largest factor, but this one "
            f"makes about {beside:,}. {_FEWER}"
        )


def check_dense_columns(rows: int, columns: int) -> None:
    if columns > MAX_DENSE:
        raise InputError(
            f"A formula may make at most {MAX_DENSE:,} columns that are not levels or rare flags of a model of the "
            f"mean, but this one makes {columns:,}. {_FEWER}"
        )
    check_dense("A formula's dense columns", rows, columns)


def check_dense(use: str, rows: int, columns: int) -> None:
    if rows * columns > MAX_CELLS:
        raise InputError(
            f"{use} may take at most {MAX_CELLS // 10**6} million cells, but would take {columns:,} columns by "
            f"{rows:,} rows. Use fewer terms, merge the levels of the largest factor, or take a sample of the rows."
        )


def check_covariance(size: int) -> None:
    if size > MAX_COVARIANCE:
        raise InputError(
            f"Errors are given for at most {MAX_COVARIANCE:,} coefficients of a treatment model, but this one has "
            f"{size:,}. Its `params`, designs and effects need none of them."
        )
