"""The one table of references."""

import re
from typing import NamedTuple

JASA = "Journal of the American Statistical Association"
AJE = "American Journal of Epidemiology"


class Reference(NamedTuple):
    authors: str  # such as "Rubin D, van der Laan MJ"
    year: int | None
    title: str
    source: str  # the journal and volume, or the publisher

    @property
    def label(self) -> str:
        """As the text cites it."""
        names = [author.rsplit(" ", 1)[0] for author in self.authors.split(", ")]
        return f"{' and '.join(names) if len(names) < 3 else f'{names[0]} et al.'} {self.year or 'n.d.'}"

    def __str__(self) -> str:
        return f"{self.authors} ({self.year or 'n.d.'}). {self.title}. {self.source}."


# fmt: off
REFERENCES = {
    "propensity score": Reference("Rosenbaum PR, Rubin DB", 1983,
        "The central role of the propensity score in observational studies for causal effects", "Biometrika 70"),
    "calibration": Reference("Gutman R, Karavani E, Shimoni Y", 2024,
        "Improving inverse probability weighting by post-calibrating its propensity scores", "Epidemiology 35"),
    "GPS": Reference("Hirano K, Imbens GW", 2004, "The propensity score with continuous treatments",
        "In Applied Bayesian Modeling and Causal Inference from Incomplete-Data Perspectives. Wiley"),
    "variance function": Reference("Carroll RJ, Ruppert D", 1988,
        "Transformation and Weighting in Regression", "Chapman and Hall"),
    "two parts": Reference("Cragg JG", 1971,
        "Some statistical models for limited dependent variables with application to the demand for durable goods",
        "Econometrica 39"),
    "weights": Reference("Robins JM, Hernán MA, Brumback B", 2000,
        "Marginal structural models and causal inference in epidemiology", "Epidemiology 11"),
    "structural Cox": Reference("Hernán MA, Brumback B, Robins JM", 2000,
        "Marginal structural models to estimate the causal effect of zidovudine on the survival of HIV-positive men",
        "Epidemiology 11"),
    "balancing weights": Reference("Li F, Morgan KL, Zaslavsky AM", 2018,
        "Balancing covariates via propensity score weighting", f"{JASA} 113"),
    "several arms": Reference("Li F, Li F", 2019,
        "Propensity score weighting for causal inference with multiple treatments", "Annals of Applied Statistics 13"),
    "entropy": Reference("Hainmueller J", 2012,
        "Entropy balancing for causal effects: a multivariate reweighting method to produce balanced samples in "
        "observational studies", "Political Analysis 20"),
    "strata": Reference("Rosenbaum PR, Rubin DB", 1984,
        "Reducing bias in observational studies using subclassification on the propensity score", f"{JASA} 79"),
    "GPS matching": Reference("Wu X, Mealli F, Kioumourtzoglou MA, Dominici F, Braun D", 2024,
        "Matching on generalized propensity scores with continuous exposures", f"{JASA} 119"),
    "variance matching": Reference("Kim D, Kim C", None,
        "Nonconstant error variance in generalized propensity score model", "Poster, Sungkyunkwan University"),
    "augmentation": Reference("Robins JM, Rotnitzky A, Zhao LP", 1994,
        "Estimation of regression coefficients when some regressors are not always observed", f"{JASA} 89"),
    "corrected matching": Reference("Abadie A, Imbens GW", 2011,
        "Bias-corrected matching estimators for average treatment effects",
        "Journal of Business & Economic Statistics 29"),
    "bound": Reference("Gruber S, Phillips RV, Lee H, van der Laan MJ", 2022,
        "Data-adaptive selection of the propensity score truncation level for inverse-probability-weighted and "
        "targeted maximum likelihood estimators of marginal point treatment effects", f"{AJE} 191"),
    "MARS": Reference("Friedman JH", 1991, "Multivariate adaptive regression splines", "Annals of Statistics 19"),
    "confounding by shrinkage": Reference("Hahn PR, Murray JS, Carvalho CM", 2020,
        "Bayesian regression tree models for causal inference: regularization, confounding, and heterogeneous effects",
        "Bayesian Analysis 15"),
    "random effects": Reference("Mundlak Y", 1978,
        "On the pooling of time series and cross section data", "Econometrica 46"),
    "curve": Reference("Kennedy EH, Ma Z, McHugh MD, Small DS", 2017,
        "Non-parametric methods for doubly robust estimation of continuous treatment effects",
        "Journal of the Royal Statistical Society B 79"),
    "g-estimation": Reference("Robins JM, Mark SD, Newey WK", 1992,
        "Estimating exposure effects by modelling the expectation of exposure conditional on confounders",
        "Biometrics 48"),
    "g-estimated ratio": Reference("Dukes O, Vansteelandt S", 2018,
        "A note on G-estimation of causal risk ratios", f"{AJE} 187"),
    "shift": Reference("Díaz Muñoz I, van der Laan MJ", 2012,
        "Population intervention causal effects based on stochastic interventions", "Biometrics 68"),
    "policy": Reference("Haneuse S, Rotnitzky A", 2013,
        "Estimation of the effect of interventions that modify the received treatment", "Statistics in Medicine 32"),
    "policy over time": Reference("Díaz I, Williams N, Hoffman KL, Schenck EJ", 2023,
        "Nonparametric causal effects based on longitudinal modified treatment policies", f"{JASA} 118"),
    "censoring": Reference("Rubin D, van der Laan MJ", 2007,
        "A doubly robust censoring unbiased transformation", "International Journal of Biostatistics 3"),
    "sequential regression": Reference("Bang H, Robins JM", 2005,
        "Doubly robust estimation in missing data and causal inference models", "Biometrics 61"),
    "targeting": Reference("van der Laan MJ, Gruber S", 2012,
        "Targeted minimum loss based estimation of causal effects of multiple time point interventions",
        "International Journal of Biostatistics 8"),
    "pooled hazard": Reference("Wen L, Young JG, Robins JM, Hernán MA", 2021,
        "Parametric g-formula implementations for causal survival analyses", "Biometrics 77"),
    "losses": Reference("Robins JM, Finkelstein DM", 2000,
        "Correcting for noncompliance and dependent censoring in an AIDS clinical trial with inverse probability of "
        "censoring weighted (IPCW) log-rank tests", "Biometrics 56"),
    "monotone": Reference("Westling T, van der Laan MJ, Carone M", 2020,
        "Correcting an estimator of a multivariate monotone function with isotonic regression",
        "Electronic Journal of Statistics 14"),
    "robust Cox": Reference("Lin DY, Wei LJ", 1989,
        "The robust inference for the Cox proportional hazards model", f"{JASA} 84"),
    "proportional hazards": Reference("Grambsch PM, Therneau TM", 1994,
        "Proportional hazards tests and diagnostics based on weighted residuals", "Biometrika 81"),
    "leverage": Reference("MacKinnon JG, White H", 1985,
        "Some heteroskedasticity-consistent covariance matrix estimators with improved finite sample properties",
        "Journal of Econometrics 29"),
    "degrees of freedom": Reference("Bell RM, McCaffrey DF", 2002,
        "Bias reduction in standard errors for linear regression with multi-stage samples", "Survey Methodology 28"),
    "score limits": Reference("Wilson EB", 1927,
        "Probable inference, the law of succession, and statistical inference", f"{JASA} 22"),
    "difference limits": Reference("Newcombe RG", 1998,
        "Interval estimation for the difference between independent proportions: comparison of eleven methods",
        "Statistics in Medicine 17"),
    "ratio limits": Reference("Donner A, Zou GY", 2012,
        "Closed-form confidence intervals for functions of the normal mean and standard deviation",
        "Statistical Methods in Medical Research 21"),
    "survey": Reference("Lumley T", 2004, "Analysis of complex survey samples", "Journal of Statistical Software 9"),
    "pooling": Reference("Rubin DB", 1987, "Multiple Imputation for Nonresponse in Surveys", "Wiley"),
    "pooled degrees of freedom": Reference("Barnard J, Rubin DB", 1999,
        "Small-sample degrees of freedom with multiple imputation", "Biometrika 86"),
}
# fmt: on


def cite(*topics: str) -> str:
    return f"({'; '.join(REFERENCES[topic].label for topic in topics)})"


def cited_in(text: str) -> list[str]:
    """The entries of the list that follows a text, in alphabetical order."""
    found = (each for each in REFERENCES.values() if re.search(rf"(\(|; ){re.escape(each.label)}[;)]", text))
    return sorted(map(str, found), key=str.casefold)
