# Curves from the R packages, for the data sets that accuracy.py writes. Usage: Rscript accuracy.R FOLDER
# FOLDER holds doses.csv and data_*.csv. Writes curves.csv: data set, package, setting, and a column a dose.
suppressMessages({library(WeightIt); library(splines); library(CausalGPS); library(SuperLearner)})
logger::log_threshold("ERROR", namespace = "CausalGPS")
folder <- commandArgs(TRUE)[1]
doses <- read.csv(file.path(folder, "doses.csv"))$w
terms <- "x1 + x2 + x3 + x4 + x5 + x6"
squares <- paste0("I(x", 1:6, "^2)", collapse = " + ")
dose_model <- as.formula(paste("w ~", terms))
outcome_models <- c(
  recipe = sprintf("y ~ ns(w, df = 4) * (%s)", terms),
  lean = sprintf("y ~ ns(w, df = 5) + w * (%s) - w", terms),
  expert = sprintf("y ~ ns(w, df = 6) + w * (%s) - w + %s", terms, squares)
)
curves <- list()

for (file in list.files(folder, "^data_")) suppressWarnings({
  d <- read.csv(file.path(folder, file))
  d$id <- seq_len(nrow(d))
  keep <- function(package, setting, curve) {
    curves[[length(curves) + 1]] <<- data.frame(file, package, setting, t(curve))
  }

  for (method in c("glm", "kernel", "ebal")) {
    d$u <- switch(method,
      glm = weightit(dose_model, d),
      kernel = weightit(dose_model, d, density = "kernel"),
      ebal = weightit(dose_model, d, method = "ebal", d.moments = 3)
    )$weights
    if (!isTRUE(sum(d$u > 1e-8) > 30)) d$u <- 1  # the weights collapsed, so go without
    for (model in names(outcome_models)) {
      fit <- lm(as.formula(outcome_models[[model]]), d, weights = u)
      keep("WeightIt", paste(model, method), sapply(doses, function(v) mean(predict(fit, transform(d, w = v)))))
    }
  }

  gps <- estimate_gps(d, dose_model, gps_density = "normal", sl_lib = "SL.glm", cvControl = list(V = 2))
  for (levels in c(10, 30)) {
    counts <- compute_counter_weight(gps, "matching", nthread = 1, delta_n = diff(range(d$w)) / levels,
                                     scale = 1, dist_measure = "l1", bin_seq = NULL)$.data
    u <- counts$counter_weight[match(d$id, counts$id)]
    for (h in c(0.2, 0.4, 0.7)) {
      line <- function(v) lm.wfit(cbind(1, d$w - v), d$y, u * dnorm(d$w, v, h * sd(d$w)))$coefficients[[1]]
      keep("CausalGPS", paste(levels, h), sapply(doses, line))
    }
  }
})
write.csv(do.call(rbind, curves), file.path(folder, "curves.csv"), row.names = FALSE)
