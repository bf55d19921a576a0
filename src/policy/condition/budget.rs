//! The limit on the work of one evaluation.

use std::cell::Cell;

use super::EvalError;

pub const MAX_STEPS: usize = 200_000;
const BYTES_PER_STEP: usize = 64;

/// Counts the steps of one evaluation. After the count exceeds [`MAX_STEPS`], every further step fails.
#[derive(Default)]
pub struct Budget {
    step_count: Cell<usize>,
}

impl Budget {
    /// Counts one step, and one more for every [`BYTES_PER_STEP`] of `byte_count`.
    pub fn charge_step(&self, byte_count: usize) -> Result<(), EvalError> {
        self.step_count.set(self.step_count.get().saturating_add(1 + byte_count / BYTES_PER_STEP));
        self.check_limit()
    }

    fn check_limit(&self) -> Result<(), EvalError> {
        if self.step_count.get() > MAX_STEPS {
            return Err(EvalError::BudgetExceeded);
        }
        Ok(())
    }

    /// Combines `results` as CEL's `||` does: one `true` overrides any errors.
    pub fn evaluate_any(&self, results: impl Iterator<Item = Result<bool, EvalError>>) -> Result<bool, EvalError> {
        self.short_circuit(true, results)
    }

    /// Combines `results` as CEL's `&&` does: one `false` overrides any errors.
    pub fn evaluate_all(&self, results: impl Iterator<Item = Result<bool, EvalError>>) -> Result<bool, EvalError> {
        self.short_circuit(false, results)
    }

    /// Returns `decisive_value` as soon as a result equals it. Otherwise returns the first error, or `!decisive_value`
    /// if there is none. An exceeded budget is never overridden.
    fn short_circuit(
        &self,
        decisive_value: bool,
        results: impl Iterator<Item = Result<bool, EvalError>>,
    ) -> Result<bool, EvalError> {
        let mut combined = Ok(!decisive_value);
        for result in results {
            self.check_limit()?;
            match result {
                Ok(value) if value == decisive_value => return Ok(decisive_value),
                Err(error) if combined.is_ok() => combined = Err(error),
                _ => {}
            }
        }
        combined
    }
}
