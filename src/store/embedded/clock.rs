//! The clock that determines when durable records expire. All times are milliseconds.
//!
//! While the process runs, only the monotonic clock advances it, so a step of the wall clock expires nothing. The wall
//! clock measures only the downtime between two processes. That measurement may be wrong, so it is provisional: it is
//! undone if the wall clock steps back, and no record is deleted because of it until it is confirmed.

/// The running time after which downtime is confirmed. No record has a longer TTL.
const CONFIRMATION_DELAY: u64 = 7 * 86_400_000;
/// A smaller difference between the two clocks is not treated as a step.
const STEP_THRESHOLD: u64 = 1_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Clock {
    /// The time that expiry times are compared with. It starts as the Unix time.
    pub now: u64,
    /// The wall clock's reading at `now`.
    pub wall_time: u64,
    /// The part of `now` that only the wall clock has measured.
    pub provisional_downtime: u64,
    /// The value of `now` at which `provisional_downtime` is confirmed.
    pub confirmation_time: u64,
}

impl Clock {
    pub fn new(wall_time: u64) -> Self {
        Self { now: wall_time, wall_time, provisional_downtime: 0, confirmation_time: 0 }
    }

    /// Adds the downtime between the saved state and `wall_time`.
    pub fn resume_at(&mut self, wall_time: u64) {
        self.undo_downtime(self.wall_time.saturating_sub(wall_time));
        // If the wall clock was behind `now` and has been corrected since, the correction is not downtime.
        let downtime = wall_time.saturating_sub(self.wall_time.max(self.now));
        self.now += downtime;
        self.provisional_downtime += downtime;
        self.confirmation_time = self.now + CONFIRMATION_DELAY;
        self.wall_time = wall_time;
    }

    /// Adds `elapsed` monotonic time. Returns true if the wall clock has stepped, in which case the state must be saved,
    /// or the next process would count the step as downtime.
    pub fn advance_by(&mut self, elapsed: u64, wall_time: u64) -> bool {
        self.now += elapsed;
        self.wall_time += elapsed;
        if self.now >= self.confirmation_time {
            self.provisional_downtime = 0;
        }
        if self.wall_time.abs_diff(wall_time) < STEP_THRESHOLD {
            return false;
        }
        self.undo_downtime(self.wall_time.saturating_sub(wall_time));
        self.wall_time = wall_time;
        true
    }

    /// A record that expired by this time stays expired whatever the wall clock does, so it can be deleted.
    pub fn get_confirmed_time(&self) -> u64 {
        self.now.saturating_sub(self.provisional_downtime)
    }

    fn undo_downtime(&mut self, backward_step: u64) {
        let undone = backward_step.min(self.provisional_downtime);
        self.now = self.now.saturating_sub(undone);
        self.provisional_downtime -= undone;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const START: u64 = 1_800_000_000_000;
    const HOUR: u64 = 3_600_000;

    #[test]
    fn wall_clock_steps_do_not_change_a_running_clock() {
        let mut clock = Clock::new(START);
        assert!(!clock.advance_by(10, START + 10));
        assert!(clock.advance_by(10, START + 2 * HOUR));
        assert!(clock.advance_by(10, START - 2 * HOUR));
        assert_eq!((clock.now, clock.get_confirmed_time()), (START + 30, START + 30));
    }

    #[test]
    fn step_observed_before_a_restart_is_not_downtime() {
        for (before_restart, after_restart) in
            [(START + 2 * HOUR, START + 2 * HOUR), (START + 2 * HOUR, START), (START - 2 * HOUR, START)]
        {
            let mut clock = Clock::new(START);
            clock.advance_by(0, before_restart);
            clock.resume_at(after_restart);
            assert_eq!(clock.now, START);
        }
    }

    #[test]
    fn downtime_expires_records_immediately_and_deletes_them_only_when_confirmed() {
        let mut clock = Clock::new(START);
        clock.resume_at(START + 2 * HOUR);
        assert_eq!((clock.now, clock.get_confirmed_time()), (START + 2 * HOUR, START));
        clock.advance_by(CONFIRMATION_DELAY, START + 2 * HOUR + CONFIRMATION_DELAY);
        assert_eq!(clock.get_confirmed_time(), START + 2 * HOUR + CONFIRMATION_DELAY);
    }

    #[test]
    fn backward_step_undoes_downtime_while_running_or_at_the_next_start() {
        let mut running = Clock::new(START);
        running.resume_at(START + 2 * HOUR);
        let mut restarted = running;
        running.advance_by(10, START + 10);
        restarted.resume_at(START + 10);
        assert_eq!((running.now, restarted.now), (START + 10, START + 10));
    }
}
