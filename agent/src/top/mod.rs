//! The node, live in a terminal: this asks the agent and reads the keys, and `screen` draws.

mod screen;

use std::os::fd::AsFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use anyhow::Context;
use bytes::Bytes;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event, KeyCode, KeyModifiers};
use signal_hook::consts::{SIGINT, SIGTERM};

use self::screen::{Node, Screen};
use crate::export::{STATUS_ROUTE, traces};

/// As often as the agent has news.
const ASK_EVERY: Duration = Duration::from_millis(500);
const SPAN: Duration = Duration::from_mins(1);
const MAX_ZOOM: u32 = 16;

fn look(get: &impl Fn(&str) -> anyhow::Result<Bytes>) -> anyhow::Result<Node> {
    let (status, traces) =
        (get(STATUS_ROUTE)?, get(&format!("{}?since={}s", traces::ROUTE, SPAN.as_secs()))?);
    let parse = || {
        serde_json::Result::Ok(Node {
            status: serde_json::from_slice(&status)?,
            traces: serde_json::from_slice(&traces)?,
        })
    };
    parse().context("the answer is not gpuwarden's")
}

pub(crate) fn run(
    get: impl Fn(&str) -> anyhow::Result<Bytes> + Send + 'static,
    has_colour: bool,
) -> anyhow::Result<()> {
    let screen = Screen { node: look(&get)?, failure: None, has_colour, zoom: 1, scroll: 0 };
    let (sender, news) = mpsc::sync_channel(1);
    // An agent that hangs must not hold the keys up.
    std::thread::spawn(move || {
        while sender.send(look(&get)).is_ok() {
            std::thread::sleep(ASK_EVERY);
        }
    });
    let is_stopped = Arc::new(AtomicBool::new(false));
    // crossterm reads a terminal that has gone for ever, and SIGHUP does not always come.
    std::thread::spawn(|| {
        let stdout = std::io::stdout();
        while poll(&mut [PollFd::new(stdout.as_fd(), PollFlags::empty())], PollTimeout::NONE)
            .is_err()
        {}
        signal_hook::low_level::exit(1);
    });
    for signal in [SIGINT, SIGTERM] {
        signal_hook::flag::register(signal, is_stopped.clone())?;
    }
    let outcome = attend(&mut ratatui::try_init()?, screen, &news, &is_stopped);
    ratatui::try_restore().context("cannot restore the terminal").and(outcome)
}

fn attend(
    terminal: &mut DefaultTerminal,
    mut screen: Screen,
    news: &mpsc::Receiver<anyhow::Result<Node>>,
    is_stopped: &AtomicBool,
) -> anyhow::Result<()> {
    while !is_stopped.load(Relaxed) {
        for looked in news.try_iter() {
            screen.failure =
                looked.map(|node| screen.node = node).err().map(|error| format!("{error:#}"));
        }
        let page = terminal.draw(|frame| screen.draw(frame))?.area.height.saturating_sub(3);
        if !event::poll(ASK_EVERY / 2)? {
            continue;
        }
        let Event::Key(key) = event::read()? else { continue };
        match key.code {
            KeyCode::Char('q') | KeyCode::Esc => break,
            KeyCode::Char('c') if key.modifiers == KeyModifiers::CONTROL => break,
            KeyCode::Up | KeyCode::Char('k') => screen.scroll = screen.scroll.saturating_sub(1),
            KeyCode::Down | KeyCode::Char('j') => screen.scroll = screen.scroll.saturating_add(1),
            KeyCode::PageUp => screen.scroll = screen.scroll.saturating_sub(page),
            KeyCode::PageDown | KeyCode::Char(' ') => {
                screen.scroll = screen.scroll.saturating_add(page)
            }
            KeyCode::Char('-') => screen.zoom = (screen.zoom * 2).min(MAX_ZOOM),
            KeyCode::Char('+' | '=') => screen.zoom = (screen.zoom / 2).max(1),
            _ => {}
        }
    }
    Ok(())
}
