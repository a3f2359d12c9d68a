# Writes survey.csv from cohort.csv. Usage: Rscript make_survey.R FOLDER. The package survey must already be installed.
suppressMessages(library(survey))
folder <- commandArgs(TRUE)[1]; d <- read.csv(file.path(folder, "cohort.csv"))
design <- function(data, ids = ~psu) svydesign(ids, strata = ~stratum, weights = ~sw, nest = TRUE, data = data)
rows <- function(fit, design) data.frame(term = names(coef(fit)), coef = coef(fit), std_err = SE(fit), df = degf(design))
errors <- function(formula, design, ...) {
  fit <- svyglm(formula, design, control = glm.control(1e-14, 100), ...)
  rows(fit, design)
}
whole <- design(d); out <- list()
out$logit <- errors(a ~ x1 + x2 + male, whole, family = quasibinomial)
out$logit_complete_rows <- errors(a ~ x1 + x2_gaps, whole, family = quasibinomial)
out$linear <- errors(y ~ x1 + x2 + male, whole)
out$rows_as_clusters <- errors(y ~ a, design(d, ~1))
out$uneven_strata <- errors(y ~ a, design(transform(d, psu = psu + 2 * (stratum %% 3 == 0 & x1 > 0))))

# This domain lacks three whole strata, and one of the two clusters in three more.
domain <- subset(whole, x1 > -.5 & stratum > 3 & !(stratum > 12 & psu == 2))
out$domain <- errors(y ~ a, domain)
out$domain_logit <- errors(a ~ x1 + male, domain, family = quasibinomial)
out$domain_slope <- errors(y ~ x2, domain)

# A difference in each sex, and the difference between those.
out$by_male <- errors(y ~ 0 + factor(male) + factor(male):a, whole)
out$interaction <- errors(y ~ male * a, whole)
out$slope_interaction <- errors(y ~ male * x2, whole)

# The multinomial logit with no covariates: the log odds of each drug against the first.
shares <- svymean(~drug, whole)
odds <- svycontrast(shares, list(B = quote(log(drugB / drugA)), C = quote(log(drugC / drugA))))
out$log_odds <- rows(odds, whole)
write.csv(do.call(rbind, Map(cbind, case = names(out), out)), file.path(folder, "survey.csv"), row.names = FALSE)
