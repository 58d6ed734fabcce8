//! Reads the config file, and refuses it with the file, line and key.

use std::path::{Path, PathBuf};

use toml::de::{DeTable, Deserializer};

use super::Config;
use super::severity::find_unknown_rule;

pub const SYSTEM_FILE: &str = "/etc/gpuwarden/config.toml";

#[derive(Debug, thiserror::Error)]
pub enum ConfigError {
    #[error("cannot read the config file {}: {cause}", path.display())]
    Unreadable { path: PathBuf, cause: std::io::Error },
    #[error("{}:{line}: {message}", path.display())]
    Invalid { path: PathBuf, line: usize, message: String },
}

/// The file that was asked for, or else the system's if there is one.
pub fn locate(asked: Option<&Path>) -> Option<&Path> {
    // A file that we may not look at must not pass for one that is not there.
    asked.or_else(|| Some(Path::new(SYSTEM_FILE)).filter(|path| path.try_exists().unwrap_or(true)))
}

/// `anomaly_kinds` are the names that `health.severity` may have besides codes.
pub fn load(
    asked: Option<&Path>,
    anomaly_kinds: &'static [&'static str],
) -> Result<Config, ConfigError> {
    let Some(path) = locate(asked) else { return Ok(Config::default()) };
    let bytes = gpuwarden_io::input::read(path)
        .map_err(|cause| ConfigError::Unreadable { path: path.into(), cause })?;
    let mut config = parse(&bytes, anomaly_kinds).map_err(|(offset, message)| {
        let line = 1 + bytes.iter().take(offset).filter(|&&byte| byte == b'\n').count();
        ConfigError::Invalid { path: path.into(), line, message }
    })?;
    let files = [&mut config.server.web_config, &mut config.dcgm_exporter.counters];
    files.into_iter().flatten().for_each(|own| *own = path.parent().unwrap_or(path).join(&own));
    Ok(config)
}

/// Fails with a byte offset and a message.
fn parse(bytes: &[u8], anomaly_kinds: &'static [&'static str]) -> Result<Config, (usize, String)> {
    let text = str::from_utf8(bytes)
        .map_err(|error| (error.valid_up_to(), "not UTF-8: save the file as UTF-8".to_owned()))?;
    let offset = |error: &toml::de::Error| error.span().map_or(0, |span| span.start);
    let table = DeTable::parse(text).map_err(|error| {
        let start = text.floor_char_boundary(offset(&error));
        let line = text[text[..start].rfind('\n').map_or(0, |end| end + 1)..].lines().next();
        let line: String = line.unwrap_or_default().trim().chars().take(60).collect();
        (start, format!("{}, in {line:?}", error.message()))
    })?;

    let config: Config = serde_path_to_error::deserialize(Deserializer::from(table.clone()))
        .map_err(|error| {
            let message = error.inner().message().replace("unknown field", "unknown key");
            (offset(error.inner()), format!("{}: {message}", error.path()))
        })?;
    if let Some(key) = find_unknown_rule(table.get_ref(), anomaly_kinds) {
        let error = key.get_ref();
        return Err((key.span().start, format!("health.severity.{}: {error}", error.name)));
    }
    config.validate().map_err(|(keys, message)| {
        let written = keys.iter().find_map(|&key| {
            let (section, name) = key.split_once('.')?;
            Some((key, table.get_ref().get(section)?.get_ref().get(name)?.span().start))
        });
        let (key, offset) = written.unwrap_or((keys[0], 0));
        (offset, format!("{key}: {message}"))
    })?;
    Ok(config)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::DEFAULT_FILE;

    #[test]
    fn the_printed_defaults_are_the_defaults() {
        assert_eq!(parse(DEFAULT_FILE.as_bytes(), &[]), Ok(Config::default()));
        let from_windows = format!("\u{feff}{}", DEFAULT_FILE.replace('\n', "\r\n"));
        assert_eq!(parse(from_windows.as_bytes(), &[]), Ok(Config::default()));
    }

    #[test]
    fn the_commented_out_examples_are_valid() {
        let text = DEFAULT_FILE
            .replace("# node_name", "node_name")
            .replace("# dir", "dir")
            .replace("# host_engine", "host_engine");
        let config = parse(text.as_bytes(), &[]).unwrap();
        assert_eq!(
            (&*config.node_name(), config.state_dir()),
            ("gpu-17", "/var/lib/gpuwarden".into())
        );
    }

    #[test]
    fn a_bad_file_is_refused_with_line_and_key() {
        let file = tempfile::NamedTempFile::new().unwrap();
        for (text, expected) in [
            ("[idle]\n\nafer = \"1h\"", ":3: idle.afer: unknown key `afer`, expected `after`"),
            ("\n[idel]", ":2: idel: unknown key"),
            (
                "[idle]\nafter = 60",
                ":2: idle.after: invalid type: integer `60`, expected a duration",
            ),
            ("[idle]\nafter = \"60\"", ":2: idle.after: \"60\" is not a duration"),
            ("[idle]\nafter = 1h", ":2: "),
            ("[idle]\nthreshold = 5", ":2: idle.threshold: must be a ratio"),
            ("[idle]\nthreshold = nan", ":2: idle.threshold: must be a ratio"),
            (
                "\nsampling.interval = \"1ms\"",
                ":2: sampling.interval: 1ms is not between 10ms and 10s",
            ),
            ("[sampling]\nsource = \"rocm\"", ":2: sampling.source: unknown variant `rocm`"),
            ("[sampling]\ndriver_budget = 5", ":2: sampling.driver_budget: must be a ratio"),
            ("[dcgm]\nhost_engine = \"::1:5555\"", ":2: dcgm.host_engine: must be like"),
            ("[dcgm]\nhost_engine = \"5555\"", ":2: dcgm.host_engine: must be like"),
            ("[server]\nlisten = \"9488\"", ":2: server.listen: \"9488\" is not an address"),
            ("[cost.gpu_hour]\nH100 = -1", ":2: cost.gpu_hour.H100: must be a number from 0 up"),
            ("[cost]\nfactor = { spot = 0.3 }", ":2: cost.factor.spot: \"spot\" is not like"),
            ("[fleet]\nprometheus = 'prom:9090'", ":2: fleet.prometheus: must be a URL like"),
            ("[fleet]\nselector = '{a=\"b\"}'", ":2: fleet.selector: must be PromQL matchers"),
            ("[reaper]\nexempt.user = ['ann']", ":2: reaper.exempt.user: unknown key"),
            (
                "[health.severity]\nstalled = 'off'\n'xid:1' = 'off'\nstaled = 'off'",
                ":4: health.severity.staled: \"staled\" is no rule. Name a code, as in \"xid:119\", or a kind of anomaly: xid, stalled",
            ),
            ("[health]\necc_corrected_warning = 5000", ":2: health.ecc_corrected_warning: "),
        ] {
            std::fs::write(&file, text).unwrap();
            let error = load(Some(file.path()), &["xid", "stalled"]).unwrap_err().to_string();
            assert!(error.starts_with(&format!("{}{expected}", file.path().display())), "{error}");
        }
    }

    /// Each setting by itself, those that are commented out too.
    fn settings() -> Vec<String> {
        let sections = DEFAULT_FILE.split("\n[").skip(1).filter_map(|own| own.split_once('\n'));
        let each = |(head, rest): (&'static str, &'static str)| {
            let head = head.split(' ').next().unwrap();
            let lines =
                rest.lines().filter_map(|line| line.trim_start_matches("# ").split(" #").next());
            lines
                .filter(|line| line.contains(" = "))
                .map(move |line| format!("[{head}\n{}", line.trim()))
        };
        sections.flat_map(each).collect()
    }

    proptest::proptest! {
        #[test]
        fn fuzz_a_refusal_has_a_place_in_the_file_and_a_reason(bytes in gpuwarden_harness::damaged(settings())) {
            assert!(parse(&bytes, &[]).err().is_none_or(|(offset, reason)| offset <= bytes.len() && !reason.is_empty()));
        }
    }
}
