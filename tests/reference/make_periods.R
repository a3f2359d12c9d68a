# Rscript make_periods.R FOLDER. Reads periods.csv, and writes what R computes on it to periods.json.
suppressMessages(library(survival))
folder <- commandArgs(TRUE)[1]; exact <- list(epsilon = 1e-13)
s <- read.csv(file.path(folder, "periods.csv"))
s$first <- s$period == 0; s$last <- ave(s$a, s$id, FUN = function(a) c(0, head(a, -1))); s$lost <- is.na(s$event)
chance <- function(formula, data, own) { p <- fitted(glm(formula, binomial, data, control = exact)); ifelse(own, p, 1 - p) }
within <- function(x, f = cumprod) ave(as.numeric(x), s$id, FUN = f)
own <- chance(a ~ last + first + w1 + l1 + l2, s, s$a == 1); stays <- chance(lost ~ a + l1 + l2, s, s$lost)
curve <- function(plan) { w <- within((s$a == plan) * (!s$lost) / own / stays)
  unname(1 - cumprod(1 - tapply(w * (s$event %in% 1), s$period, sum) / tapply(w, s$period, sum))) }
s$sw <- within(chance(a ~ last + first + w1, s, s$a == 1) / own)
msm <- coxph(Surv(period, period + 1, event) ~ a + w1, s[!s$lost, ], weights = sw, cluster = id, ties = "breslow")

jsonlite::write_json(list(
  risks = list(always = curve(1), never = curve(0), if_high = curve(within(s$l1 > 0.5, cummax))),
  msm = list(params = unname(coef(msm)), bse_weights_fixed = unname(sqrt(diag(vcov(msm)))))
), file.path(folder, "periods.json"), digits = NA, auto_unbox = TRUE, pretty = TRUE)
