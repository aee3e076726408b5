# Rscript probit_bayesm.R FILE: Gibbs sampling with bayesm, one chain on each of two cores.
suppressMessages({library(bayesm); library(jsonlite); library(posterior)})
data <- read.csv(commandArgs(TRUE)[1])
names <- sort(unique(data$choice))
size <- length(names)
order <- c(names[-1], names[1])  # bayesm takes the last alternative as the base
attributes <- as.matrix(data[, paste0("x", rep(1:4, each = size), "_", order)])
design <- createX(size, na = 4, nd = NULL, Xa = attributes, Xd = NULL, DIFF = TRUE)

began <- proc.time()[[3]]
chains <- parallel::mclapply(1:2, mc.cores = 2, function(seed) {
  set.seed(seed)
  given <- list(p = size, y = match(data$choice, order), X = design)
  capture.output(run <- rmnpGibbs(given, Mcmc = list(R = 20000, nprint = 0)))
  scale <- run$sigmadraw[, 1]
  cbind(run$betadraw / sqrt(scale), (run$sigmadraw / scale)[, -1])[-(1:2000), ]
})
seconds <- proc.time()[[3]] - began

ess <- sapply(seq_len(ncol(chains[[1]])), function(k) ess_bulk(sapply(chains, function(x) x[, k])))
labels <- c(sprintf("asc[%s]", names[-1]), paste0("x", 1:4))
params <- setNames(colMeans(do.call(rbind, chains))[seq_along(labels)], labels)
cat(toJSON(list(seconds = seconds, ess = min(ess), params = as.list(params)),
  digits = 8, auto_unbox = TRUE), "\n")
