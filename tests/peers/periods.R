# lmtp's CPU seconds, with its default learners. Usage: Rscript periods.R JOB FILE PERIODS
suppressMessages(library(lmtp))
arguments <- commandArgs(TRUE)
wide <- read.csv(arguments[2])
periods <- seq_len(as.integer(arguments[3])) - 1
columns <- function(name) paste0(name, "_", periods)

risk <- function(treatment, shift, ...) {
  lmtp_tmle(wide, columns(treatment), columns("event"), baseline = c("w1_0", "w2_0"), shift = shift,
            time_vary = lapply(periods, function(t) paste0(c("l1_", "l2_"), t)), cens = columns("seen"),
            outcome_type = "survival", ...)
}
job <- switch(arguments[1],
  strategies = function() lapply(c(static_binary_on, static_binary_off), risk, treatment = "a", mtp = FALSE, folds = 1),
  shift = function() risk("dose", function(data, trt) data[[trt]] - 0.5, mtp = TRUE))
cat(sum(system.time(suppressWarnings(job()))[c("user.self", "sys.self")]), "\n")
