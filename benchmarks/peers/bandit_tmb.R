# Rscript bandit_tmb.R FILE: Laplace with TMB on two threads. Compiling the C++ is not timed.
suppressMessages({library(TMB); library(jsonlite)})
data <- read.csv(commandArgs(TRUE)[1])
subjects <- length(unique(data$id))
here <- dirname(sub("--file=", "", grep("--file=", commandArgs(), value = TRUE)))
build <- file.path(tools::R_user_dir("bandit_tmb", "cache"), "bandit_tmb")
if (!file.exists(dynlib(build))) {
  dir.create(dirname(build), recursive = TRUE, showWarnings = FALSE)
  file.copy(file.path(here, "bandit_tmb.cpp"), dirname(build))
  compile(paste0(build, ".cpp"), flags = "-O2", framework = "TMBad", openmp = TRUE)
}
dyn.load(dynlib(build))
invisible(openmp(2L, DLL = "bandit_tmb"))

began <- proc.time()[[3]]
wide <- function(x) matrix(x, subjects, byrow = TRUE)
model <- MakeADFun(
  list(choice = wide(data$choice - 1L), reward = wide(data$reward)),
  list(mu = c(0, 0), log_sd = c(-1, -1), corr = 0, u = matrix(0, subjects, 2)),
  random = "u", DLL = "bandit_tmb", silent = TRUE
)
best <- nlminb(model$par, model$fn, model$gr)
errors <- sdreport(model)
seconds <- proc.time()[[3]] - began

p <- unname(best$par)
effects <- c("alpha.Intercept", "tau.Intercept")
labels <- c(effects, sprintf("sd(%s|id)", effects), "corr(alpha.Intercept,tau.Intercept|id)")
params <- setNames(c(p[1:2], exp(p[3:4]), p[5] / sqrt(1 + p[5]^2)), labels)
cat(toJSON(list(seconds = seconds, loglik = -best$objective, params = as.list(params)),
  digits = 8, auto_unbox = TRUE), "\n")
