//! Compares the counter with a list of every call, and the Redis scripts with the counter, on a simulated clock.

use std::time::Duration;

use callward::store::Counter;
use callward::types::Rate;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use crate::helpers::parse_rate;
use crate::servers::Redis;

const SECOND: u64 = 1_000_000;
const MINUTE: u64 = 60 * SECOND;
const START: u64 = 1_800_000_000 * SECOND;

fn check_property<S: Strategy>(cases: u32, strategy: S, test: impl Fn(S::Value)) {
    let config = Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() };
    let outcome = TestRunner::new(config).run(&strategy, |value| {
        test(value);
        Ok(())
    });
    outcome.unwrap();
}

/// Generates intervals between calls, many of which end at or next to the boundary of a slice or window.
fn generate_intervals() -> impl Strategy<Value = Vec<u64>> {
    vec(
        prop_oneof![4 => 0..2_u64, 4 => 0..8 * SECOND, 2 => Just(6 * SECOND - 1), 2 => Just(6 * SECOND), 1 => Just(MINUTE)],
        1..150,
    )
}

fn generate_rates() -> impl Strategy<Value = Vec<Rate>> {
    let per = |seconds| move |calls| Rate { max_calls: calls, window: Duration::from_secs(seconds) };
    ((0..25_u32).prop_map(per(60)), proptest::option::of((1..60_u32).prop_map(per(300))))
        .prop_map(|(short, long)| [short].into_iter().chain(long).collect())
}

fn get_window_micros(rate: &Rate) -> u64 {
    rate.window.as_micros() as u64
}

fn count_recent_calls(calls: &[u64], now: u64, duration: u64) -> u32 {
    calls.iter().filter(|call| now - **call < duration).count() as u32
}

/// Returns the script `source`, changed to take the time from its last argument.
fn replace_clock(source: &str) -> redis::Script {
    redis::Script::new(&source.replace("redis.call('TIME')", "{0, table.remove(ARGV)}"))
}

/// Runs `admit.lua` on a simulated clock.
struct Script {
    connection: redis::Connection,
    script: redis::Script,
}

impl Script {
    fn load(redis: &Redis) -> Self {
        let script = replace_clock(include_str!("../../src/store/redis/admit.lua"));
        redis.run_command(&["DEL", "counter"]);
        Self { connection: redis.connect().unwrap(), script }
    }

    fn admit_call(&mut self, now: u64, rates: &[Rate]) -> Option<Duration> {
        let limits: Vec<_> = rates.iter().map(|rate| (get_window_micros(rate), rate.max_calls)).collect();
        let wait: u64 = self.script.key("counter").arg(limits).arg(now).invoke(&mut self.connection).unwrap();
        (wait > 0).then(|| Duration::from_micros(wait))
    }
}

#[test]
fn no_window_exceeds_the_limit_and_calls_expire_at_most_a_tenth_late() {
    check_property(300, (generate_rates(), generate_intervals()), |(rates, intervals)| {
        let (mut counter, mut calls, mut now) = (Counter::default(), Vec::new(), START);
        for interval in intervals {
            now += interval;
            if counter.admit_call(now, &rates).is_none() {
                calls.push(now);
                assert!(
                    rates.iter().all(|rate| count_recent_calls(&calls, now, get_window_micros(rate)) <= rate.max_calls)
                );
            } else {
                assert!(
                    rates.iter().any(
                        |rate| count_recent_calls(&calls, now, get_window_micros(rate) / 10 * 11) >= rate.max_calls
                    )
                );
            }
        }
    });
}

#[test]
fn retry_after_is_exact() {
    check_property(
        300,
        (generate_rates().prop_filter("admits some", |rates| rates[0].max_calls > 0), generate_intervals()),
        |(rates, intervals)| {
            let (mut counter, mut now) = (Counter::default(), START);
            for interval in intervals {
                now += interval;
                if let Some(wait) = counter.admit_call(now, &rates) {
                    now += wait.as_micros() as u64;
                    assert_eq!(counter.admit_call(now - 1, &rates), Some(Duration::from_micros(1)));
                    assert_eq!(counter.admit_call(now, &rates), None);
                }
            }
        },
    );
}

#[test]
fn script_matches_the_counter_across_a_reload() {
    let redis = Redis::start();
    check_property(60, (generate_rates(), generate_rates(), generate_intervals()), |(before, after, intervals)| {
        let (mut script, mut counter, mut now) = (Script::load(&redis), Counter::default(), START);
        for (index, interval) in intervals.into_iter().enumerate() {
            now += interval;
            let rates = if index / 40 % 2 == 0 { &before } else { &after };
            assert_eq!(script.admit_call(now, rates), counter.admit_call(now, rates));
        }
    });
}

#[test]
fn backward_clock_step_admits_no_excess_call() {
    let redis = Redis::start();
    check_property(
        40,
        (generate_rates(), generate_intervals(), 1..30_usize, 1..10 * MINUTE),
        |(rates, intervals, period, step)| {
            let (mut script, mut calls, mut now) = (Script::load(&redis), Vec::new(), START);
            for (index, interval) in intervals.into_iter().enumerate() {
                now += interval;
                if script.admit_call(now - (index / period) as u64 * step, &rates).is_none() {
                    calls.push(now);
                    assert!(
                        rates
                            .iter()
                            .all(|rate| count_recent_calls(&calls, now, get_window_micros(rate)) <= rate.max_calls)
                    );
                }
            }
        },
    );
}

#[test]
fn backward_clock_step_of_an_hour_refuses_calls_for_one_window() {
    let redis = Redis::start();
    let (mut script, rates) = (Script::load(&redis), [parse_rate("1/minute")]);
    assert_eq!(script.admit_call(START + 60 * MINUTE, &rates), None);
    assert_eq!(script.admit_call(START, &rates), Some(Duration::from_secs(60)));
    assert_eq!(script.admit_call(START + MINUTE, &rates), None);
}

#[test]
fn counter_in_redis_stays_small_and_expires_after_its_longest_window() {
    let redis = Redis::start();
    let mut script = Script::load(&redis);
    assert_eq!(script.admit_call(START, &[parse_rate("5/hour")]), None);
    for call in 0..1000 {
        assert_eq!(script.admit_call(START + call * SECOND / 5, &[parse_rate("1000000/minute")]), None);
    }
    assert!(redis.query::<u64>(&["STRLEN", "counter"]) < 220);
    assert!((3000..=3402).contains(&redis.query::<u64>(&["TTL", "counter"])));
}

#[test]
fn refund_of_an_expired_call_removes_no_other_call() {
    let redis = Redis::start();
    let (mut script, rates) = (Script::load(&redis), [parse_rate("1/second")]);
    assert_eq!(script.admit_call(START, &rates), None);
    assert_eq!(script.admit_call(START + SECOND, &rates), None);
    let refund = replace_clock(include_str!("../../src/store/redis/refund.lua"));
    refund.key("counter").arg(START).arg(SECOND).arg(START + SECOND).invoke::<()>(&mut script.connection).unwrap();
    assert_eq!(script.admit_call(START + SECOND, &rates), Some(Duration::from_secs(1)));
}
