# Rscript ordered.R FILE logit|probit [NODES]: clm, or clmm when quadrature nodes are given.
suppressMessages({library(ordinal); library(jsonlite)})
given <- commandArgs(TRUE)
mixed <- length(given) > 2
data <- transform(read.csv(given[1]), y = ordered(y), id = factor(id))
terms <- paste0("x", 1:10)

began <- proc.time()[[3]]
fit <- if (mixed) {
  clmm(reformulate(c(terms, "(1 | id)"), "y"), data = data, link = given[2], nAGQ = as.integer(given[3]))
} else {
  clm(reformulate(terms, "y"), data = data, link = given[2])
}
se <- sqrt(diag(vcov(fit)))
seconds <- proc.time()[[3]] - began

params <- c(setNames(fit$alpha, sprintf("threshold[%s]", names(fit$alpha))), fit$beta)
if (mixed) params["sd(Intercept|id)"] <- fit$ST$id[1, 1]
cat(toJSON(list(seconds = seconds, loglik = c(logLik(fit)), params = as.list(params)),
  digits = 8, auto_unbox = TRUE), "\n")
