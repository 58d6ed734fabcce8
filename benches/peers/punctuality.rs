//! Measures whether the agent takes every sample on time, also while many clients scrape it.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use gpuwarden_harness::{HttpClient, PROMETHEUS_HEADERS};

use crate::contender::Contender;

const TICK_MILLISECONDS: u64 = 100;
const SCRAPERS: usize = 64;
const LOAD_WINDOW: Duration = Duration::from_secs(20);

/// A window ends at the agent's last whole second, so it can begin up to this much earlier.
const MARGIN: Duration = Duration::from_secs(1);

/// The agent's samples of all GPUs in a window of time.
pub struct Ticks {
    /// How many samples are missing.
    pub missing: f64,
    /// How late each of the others was, in ascending order.
    delays_milliseconds: Vec<u64>,
}

impl Ticks {
    /// Reads the most recent `window`, which is a whole number of seconds, from the power traces.
    pub fn read(agent: &Contender, window: Duration) -> Self {
        let traces = agent.json(&format!("/api/v1/traces?since={}s", (window + MARGIN).as_secs()));
        let window_milliseconds = window.as_millis() as u64;
        let end = traces["seconds"].as_f64().unwrap() as u64 * 1_000;
        let start = end - window_milliseconds;

        let mut delays_milliseconds = Vec::new();
        for gpu in traces["gpus"].as_array().unwrap() {
            for point in gpu["power_watts"].as_array().unwrap() {
                let taken_at = (point[0].as_f64().unwrap() * 1e3).round() as u64;
                if (start..end).contains(&taken_at) {
                    delays_milliseconds.push(taken_at % TICK_MILLISECONDS);
                }
            }
        }
        delays_milliseconds.sort();

        let expected = window_milliseconds / TICK_MILLISECONDS * agent.gpus() as u64;
        Self { missing: expected as f64 - delays_milliseconds.len() as f64, delays_milliseconds }
    }

    fn delay_percentile(&self, percent: usize) -> u64 {
        self.delays_milliseconds[(self.delays_milliseconds.len() - 1) * percent / 100]
    }
}

/// Has many clients scrape the agent without a pause, and returns how many samples it lost.
pub fn samples_lost_under_load(agent: &Contender) -> f64 {
    let address = agent.address;
    let load_time = LOAD_WINDOW + MARGIN;
    let deadline = Instant::now() + load_time;
    let scrapers: Vec<_> = (0..SCRAPERS)
        .map(|_| std::thread::spawn(move || count_scrapes(address, deadline)))
        .collect();
    let scrapes: u64 = scrapers.into_iter().map(|scraper| scraper.join().unwrap()).sum();

    let ticks = Ticks::read(agent, LOAD_WINDOW);
    println!(
        "{SCRAPERS} scrapers got {} answers a second. Ticks were late by {} ms at the median, \
         {} ms at p99, and {} ms at most",
        scrapes / load_time.as_secs(),
        ticks.delay_percentile(50),
        ticks.delay_percentile(99),
        ticks.delay_percentile(100),
    );

    let dropped = agent.scrape().unwrap().get("gpuwarden_samples_dropped_total").unwrap();
    ticks.missing + dropped
}

/// Scrapes over one connection, and returns how many scrapes ended before the deadline.
fn count_scrapes(address: SocketAddr, deadline: Instant) -> u64 {
    let client = HttpClient::plain(address);
    let mut scrapes = 0;
    loop {
        let reply = client.get("/metrics", PROMETHEUS_HEADERS).unwrap();
        assert_eq!(reply.status, 200);
        if Instant::now() >= deadline {
            return scrapes;
        }
        scrapes += 1;
    }
}
