# lmtp's estimate of a shift of -1, with its default learners. Usage: Rscript shift.R FOLDER
suppressMessages(library(lmtp))
folder <- commandArgs(TRUE)[1]
set.seed(0)
files <- list.files(folder, "^data_", full.names = TRUE)
answers <- lapply(files, function(file) {
  d <- read.csv(file)
  lowered <- function(data, trt) pmax(data[[trt]] - 1, min(d$dose))
  fit <- suppressWarnings(lmtp_sdr(d, "dose", "y", baseline = grep("^x", names(d), value = TRUE), shift = lowered,
                                   mtp = TRUE, outcome_type = "continuous", folds = 2))
  influence <- fit$estimate@eif - d$y
  data.frame(estimate = fit$estimate@x - mean(d$y), std_err = sd(influence) / sqrt(nrow(d)))
})
write.csv(do.call(rbind, answers), file.path(folder, "answers.csv"), row.names = FALSE)
