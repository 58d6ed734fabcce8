//! The part of an object's metadata that we read. Its managed fields can be most of an object.

use std::collections::BTreeMap;
use std::fmt;

use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Metadata {
    pub namespace: String,
    pub name: String,
    pub uid: String,
    pub resource_version: String,
    pub deletion_timestamp: Option<String>,
    pub labels: StringMap,
    pub annotations: StringMap,
    owner_references: Vec<OwnerReference>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct OwnerReference {
    pub api_version: String,
    pub kind: String,
    pub name: String,
    controller: Option<bool>,
}

impl Metadata {
    pub fn controller(&self) -> Option<&OwnerReference> {
        self.owner_references.iter().find(|owner| owner.controller == Some(true))
    }
}

/// Labels or annotations. They stay JSON, since a map of very many short ones takes ten times that.
#[derive(Debug, Default, Deserialize)]
pub struct StringMap(Option<Box<RawValue>>);

impl StringMap {
    pub fn get(&self, key: &str) -> Option<String> {
        self.select(1, |other| other == key).into_values().next()
    }

    /// The first entries whose keys are wanted, up to `limit` of them.
    pub fn select(
        &self,
        limit: usize,
        is_wanted: impl Fn(&str) -> bool,
    ) -> BTreeMap<String, String> {
        let Some(json) = &self.0 else { return BTreeMap::new() };
        json.deserialize_map(Selection { limit, is_wanted }).unwrap_or_default()
    }
}

struct Selection<Filter> {
    limit: usize,
    is_wanted: Filter,
}

impl<'de, Filter: Fn(&str) -> bool> Visitor<'de> for Selection<Filter> {
    type Value = BTreeMap<String, String>;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a map of strings")
    }

    fn visit_map<Map: MapAccess<'de>>(self, mut map: Map) -> Result<Self::Value, Map::Error> {
        let mut selected = BTreeMap::new();
        while let Some((key, value)) = map.next_entry::<String, &RawValue>()? {
            if selected.len() < self.limit
                && (self.is_wanted)(&key)
                && let Ok(value) = serde_json::from_str(value.get())
            {
                selected.insert(key, value);
            }
        }
        Ok(selected)
    }
}
