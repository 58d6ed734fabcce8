//! `gpuwarden top`. This file asks the agent and reads the keys, and `screen` draws.

mod screen;
mod sparkline;

use std::os::fd::AsFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use anyhow::Context;
use bytes::Bytes;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event, KeyCode, KeyEvent, KeyModifiers};
use signal_hook::consts::{SIGINT, SIGTERM};

use self::screen::{NodeView, Screen};
use crate::http::{STATUS_ROUTE, traces};

/// The agent publishes a snapshot this often.
const ASK_EVERY: Duration = Duration::from_millis(500);
const SPAN: Duration = Duration::from_mins(1);
const MAX_ZOOM: u32 = 16;

fn fetch(get: &impl Fn(&str) -> anyhow::Result<Bytes>) -> anyhow::Result<NodeView> {
    let status = get(STATUS_ROUTE)?;
    let traces = get(&format!("{}?since={}s", traces::ROUTE, SPAN.as_secs()))?;
    let problem = "the answer is not gpuwarden's";
    Ok(NodeView {
        status: serde_json::from_slice(&status).context(problem)?,
        traces: serde_json::from_slice(&traces).context(problem)?,
    })
}

/// Shows the node until the user quits. `get` returns the body of one of the agent's routes.
pub(crate) fn run(
    get: impl Fn(&str) -> anyhow::Result<Bytes> + Send + 'static,
    has_colour: bool,
) -> anyhow::Result<()> {
    let screen = Screen { node: fetch(&get)?, failure: None, has_colour, zoom: 1, scroll: 0 };

    // The keys must keep working while the agent hangs.
    let (sender, updates) = mpsc::sync_channel(1);
    std::thread::spawn(move || {
        while sender.send(fetch(&get)).is_ok() {
            std::thread::sleep(ASK_EVERY);
        }
    });

    std::thread::spawn(exit_when_terminal_closes);
    let is_stopped = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM] {
        signal_hook::flag::register(signal, is_stopped.clone())?;
    }

    let outcome = event_loop(&mut ratatui::try_init()?, screen, &updates, &is_stopped);
    ratatui::try_restore().context("cannot restore the terminal").and(outcome)
}

/// crossterm would go on reading a closed terminal for ever, and SIGHUP does not always come.
fn exit_when_terminal_closes() {
    let stdout = std::io::stdout();
    // With no events asked for, this waits for a hang-up. It fails when a signal interrupts it.
    while poll(&mut [PollFd::new(stdout.as_fd(), PollFlags::empty())], PollTimeout::NONE).is_err() {
    }
    signal_hook::low_level::exit(1);
}

fn event_loop(
    terminal: &mut DefaultTerminal,
    mut screen: Screen,
    updates: &mpsc::Receiver<anyhow::Result<NodeView>>,
    is_stopped: &AtomicBool,
) -> anyhow::Result<()> {
    while !is_stopped.load(Relaxed) {
        for update in updates.try_iter() {
            match update {
                Ok(node) => {
                    screen.node = node;
                    screen.failure = None;
                }
                Err(error) => screen.failure = Some(format!("{error:#}")),
            }
        }
        let height = terminal.draw(|frame| screen.draw(frame))?.area.height;

        if !event::poll(ASK_EVERY / 2)? {
            continue;
        }
        let Event::Key(key) = event::read()? else { continue };
        if is_quit(key) {
            break;
        }
        scroll_or_zoom(&mut screen, key.code, height.saturating_sub(3));
    }
    Ok(())
}

fn is_quit(key: KeyEvent) -> bool {
    let is_control_c = key.code == KeyCode::Char('c') && key.modifiers == KeyModifiers::CONTROL;
    is_control_c || matches!(key.code, KeyCode::Char('q') | KeyCode::Esc)
}

fn scroll_or_zoom(screen: &mut Screen, key: KeyCode, page_lines: u16) {
    match key {
        KeyCode::Up | KeyCode::Char('k') => screen.scroll = screen.scroll.saturating_sub(1),
        KeyCode::Down | KeyCode::Char('j') => screen.scroll = screen.scroll.saturating_add(1),
        KeyCode::PageUp => screen.scroll = screen.scroll.saturating_sub(page_lines),
        KeyCode::PageDown | KeyCode::Char(' ') => {
            screen.scroll = screen.scroll.saturating_add(page_lines)
        }
        KeyCode::Char('-') => screen.zoom = (screen.zoom * 2).min(MAX_ZOOM),
        KeyCode::Char('+' | '=') => screen.zoom = (screen.zoom / 2).max(1),
        _ => {}
    }
}
