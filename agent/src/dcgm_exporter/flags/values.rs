//! Reads the values of flags and variables. They follow Go's rules, which clap does not have: one
//! dash is as good as two, and a switch takes a value only after `=`.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::str::FromStr;

use super::table::{self, ExporterFlag, FlagSupport};

/// `spelling` is the flag or the variable as the user wrote it.
#[derive(Debug, thiserror::Error)]
pub(crate) enum FlagError {
    #[error("{0:?} is not a flag, and dcgm-exporter's subcommands are not supported")]
    NotAFlag(String),
    #[error("{spelling} is not a known flag of dcgm-exporter. See --help")]
    Unknown { spelling: String },
    #[error("{spelling} needs a value")]
    MissingValue { spelling: String },
    #[error("{spelling} (--{name}) cannot be honoured: {reason}")]
    Refused { spelling: String, name: &'static str, reason: &'static str },
    #[error("{spelling} cannot be {value:?}: {reason}")]
    BadValue { spelling: String, value: String, reason: String },
    #[error("--{name} cannot have {pattern:?}: {cause}")]
    BadPattern { name: &'static str, pattern: String, cause: regex_lite::Error },
}

/// The flags that are set, by their long names. A switch that is off is left out.
#[derive(Default)]
pub(super) struct FlagValues {
    by_name: BTreeMap<&'static str, SetFlag>,
    /// A line for the log about each flag that has no effect.
    pub(super) ignored: Vec<String>,
}

struct SetFlag {
    spelling: String,
    values: Vec<String>,
}

fn parse_switch(text: &str) -> Result<bool, &'static str> {
    match text.to_lowercase().as_str() {
        "1" | "t" | "true" => Ok(true),
        "0" | "f" | "false" => Ok(false),
        _ => Err("expected true or false"),
    }
}

impl FlagValues {
    /// A flag overrides its variable.
    pub(super) fn read(
        arguments: &[String],
        variable: impl Fn(&str) -> Option<String>,
    ) -> Result<Self, FlagError> {
        let mut values = Self::default();
        values.add_arguments(arguments)?;
        for flag in table::all() {
            if !values.has(flag.long_name())
                && let Some(value) = variable(&flag.variable)
            {
                values.add(&flag, &flag.variable, &value);
            }
            if values.is_on(&flag)? {
                values.check_support(&flag)?;
            } else {
                values.by_name.remove(flag.long_name());
            }
        }
        Ok(values)
    }

    fn add_arguments(&mut self, arguments: &[String]) -> Result<(), FlagError> {
        let mut arguments = arguments.iter().map(String::as_str);
        while let Some(argument) = arguments.next() {
            let assignment = argument.split_once('=');
            let spelling = assignment.map_or(argument, |(spelling, _)| spelling);
            let Some(name) = spelling.strip_prefix("--").or(spelling.strip_prefix('-')) else {
                return Err(FlagError::NotAFlag(argument.into()));
            };
            let Some(flag) = table::all().find(|flag| flag.names.contains(&name)) else {
                return Err(FlagError::Unknown { spelling: spelling.into() });
            };

            let value = match assignment {
                Some((_, value)) => value,
                None if flag.is_switch => "true",
                None => arguments
                    .next()
                    .ok_or_else(|| FlagError::MissingValue { spelling: spelling.into() })?,
            };
            self.add(&flag, spelling, value);
        }
        Ok(())
    }

    fn add(&mut self, flag: &ExporterFlag, spelling: &str, value: &str) {
        let set_flag = self
            .by_name
            .entry(flag.long_name())
            .or_insert_with(|| SetFlag { spelling: spelling.into(), values: Vec::new() });
        set_flag.values.push(value.trim().into());
    }

    /// An empty value counts as none.
    fn is_on(&self, flag: &ExporterFlag) -> Result<bool, FlagError> {
        match self.text(flag.long_name()) {
            Some("") | None => Ok(false),
            Some(_) if flag.is_switch => {
                Ok(self.parse_with(flag.long_name(), parse_switch)? == Some(true))
            }
            Some(_) => Ok(true),
        }
    }

    fn check_support(&mut self, flag: &ExporterFlag) -> Result<(), FlagError> {
        let name = flag.long_name();
        let spelling = self.by_name[name].spelling.clone();
        match flag.support {
            FlagSupport::Used(_) => {}
            FlagSupport::Ignored(reason) => {
                self.ignored.push(format!("{spelling} is ignored, since {reason}"))
            }
            FlagSupport::Refused(reason) => {
                return Err(FlagError::Refused { spelling, name, reason });
            }
        }
        Ok(())
    }

    pub(super) fn has(&self, name: &str) -> bool {
        self.by_name.contains_key(name)
    }

    /// The flag's last value.
    pub(super) fn text(&self, name: &str) -> Option<&str> {
        self.by_name.get(name)?.values.last().map(String::as_str)
    }

    /// The items of a flag that may be repeated, and may have commas between its items.
    pub(super) fn list(&self, name: &str) -> impl Iterator<Item = &str> {
        let values = self.by_name.get(name).into_iter().flat_map(|flag| &flag.values);
        values.flat_map(|value| value.split(',')).map(str::trim).filter(|item| !item.is_empty())
    }

    pub(super) fn parse_with<T, E: Display>(
        &self,
        name: &str,
        parse: impl Fn(&str) -> Result<T, E>,
    ) -> Result<Option<T>, FlagError> {
        let Some(text) = self.text(name) else { return Ok(None) };
        parse(text).map(Some).map_err(|error| FlagError::BadValue {
            spelling: self.by_name[name].spelling.clone(),
            value: text.into(),
            reason: error.to_string(),
        })
    }

    pub(super) fn parse<T: FromStr<Err: Display>>(
        &self,
        name: &str,
    ) -> Result<Option<T>, FlagError> {
        self.parse_with(name, str::parse)
    }
}
