"""The built-in programs: parameter server, worker, evaluator and viewer."""
