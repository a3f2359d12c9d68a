# Times one job with an R package. Usage: Rscript peers.R JOB FILE COLUMNS
# FILE holds the table as raw doubles, column by column. Prints the best time in seconds.
# Loading the packages and the data is not timed.
args <- commandArgs(TRUE)
columns <- strsplit(args[3], ",")[[1]]
d <- as.data.frame(matrix(readBin(args[2], "double", file.size(args[2]) / 8), ncol = length(columns),
                          dimnames = list(NULL, columns)))
d$id <- seq_len(nrow(d))
covariates <- grep("^x", columns, value = TRUE)
terms <- paste(covariates, collapse = " + ")
dose <- as.formula(paste("w ~", terms))
binary <- as.formula(paste("a ~", terms))

gps_matching <- function(lambda) {
  suppressMessages({library(CausalGPS); library(SuperLearner)})
  logger::log_threshold("ERROR", namespace = "CausalGPS")
  gps <- suppressWarnings(estimate_gps(d, dose, gps_density = "normal", sl_lib = "SL.glm", cvControl = list(V = 2)))
  function() compute_counter_weight(gps, "matching", nthread = 2, delta_n = diff(range(d$w)) / 50, scale = lambda,
                                    dist_measure = "l1", bin_seq = NULL)
}

run <- suppressMessages(switch(args[1],
  dglm = { library(dglm); function() dglm(dose, ~ x1 + x2, data = d) },
  ipw = { library(WeightIt); function() vcov(lm_weightit(y ~ a, d, weightit = weightit(binary, d, method = "glm"))) },
  arms = {
    library(WeightIt); d$arm <- factor(d$arm); several <- as.formula(paste("arm ~", terms))
    function() vcov(lm_weightit(y ~ arm, d, weightit = weightit(several, d, method = "glm")))
  },
  sites = {
    library(fixest); setFixest_nthreads(2); d$site <- as.integer(d$site)
    by_site <- as.formula(paste("a ~", terms, "| site"))
    function() feglm(by_site, d, binomial, notes = FALSE)
  },
  match_one = gps_matching(1),
  match_half = gps_matching(0.5),
  curve = {
    library(WeightIt); library(splines)
    outcome <- as.formula(paste("y ~ ns(w, df = 4) +", terms, "+ w:(", terms, ")"))
    function() vcov(lm_weightit(outcome, d, weightit = weightit(dose, d, method = "glm")))
  },
  balance = {
    library(cobalt)
    function() bal.tab(binary, data = d, weights = d$u, s.d.denom = "pooled", un = TRUE, stats = c("m", "v", "ks"))
  },
  bart = {
    library(dbarts); x <- as.matrix(d[covariates])
    function() bart(cbind(x, a = d$a), d$y, cbind(x, a = 0)[d$a == 1, ], verbose = FALSE)
  },
  forest = {
    library(grf); x <- as.matrix(d[covariates])
    function() average_treatment_effect(causal_forest(x, d$y, d$a, num.threads = 2))
  },
  matchit = { library(MatchIt); function() matchit(binary, d, method = "nearest") },
  mahalanobis = { library(MatchIt); function() matchit(binary, d, distance = "mahalanobis", replace = TRUE) },
  shift = {
    library(lmtp)
    function() lmtp_sdr(d, "w", "y", baseline = covariates, shift = function(data, trt) data[[trt]] - 1, mtp = TRUE,
                        outcome_type = "continuous", folds = 1)
  },
  kaplan_meier = {
    library(survival)
    function() {
      e <- fitted(glm(binary, binomial, d))
      survfit(Surv(years, died) ~ a, d, weights = ifelse(d$a == 1, 1 / e, 1 / (1 - e)), robust = TRUE)
    }
  },
  hazard_ratio = {
    library(WeightIt); library(survival)
    function() vcov(coxph_weightit(Surv(years, died) ~ a, d, weightit = weightit(binary, d, method = "glm")))
  },
  risks = {
    library(riskRegression); library(survival); d$a <- factor(d$a)
    event <- as.formula(paste("Surv(years, died) ~ a +", terms))
    loss <- as.formula(paste("Surv(years, died == 0) ~ a +", terms))
    function() ate(coxph(event, d, x = TRUE, y = TRUE), glm(binary, binomial, d), coxph(loss, d, x = TRUE, y = TRUE),
                   data = d, times = c(1, 3, 5, 8), known.nuisance = TRUE, verbose = FALSE)
  }))

times <- c()
while (length(times) < 5 && sum(times) < 3) times <- c(times, system.time(suppressWarnings(run()))[["elapsed"]])
cat(min(times), "\n")
