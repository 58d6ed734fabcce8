//! Reads a JSON answer that holds one long list, an item at a time, as it arrives.

use std::cell::Cell;
use std::fmt;
use std::io::{self, BufReader, Read};
use std::marker::PhantomData;

use bytes::{Buf, Bytes};
use gpuwarden_io::input::Budget;
use http_body_util::BodyExt;
use hyper::body::Body;
use serde::de::{
    DeserializeOwned, DeserializeSeed, Deserializer, Error, IgnoredAny, MapAccess, SeqAccess,
    Visitor,
};
use tokio::sync::mpsc;

/// Where the list is in an answer, and how large its parts may be.
#[derive(Clone, Copy)]
pub struct Layout {
    /// The keys that lead to the list.
    pub path: &'static [&'static str],
    /// The one other key of the outermost object that is read.
    pub summary_key: &'static str,
    pub max_item_bytes: usize,
    pub max_bytes: usize,
}

/// Gives each item to `keep`, which puts what it wants of it into `kept`.
///
/// An error of the kind `InvalidData` means that the answer has another form.
pub async fn read<Item, Kept, Summary>(
    body: impl Body<Data = Bytes, Error: Into<Box<dyn std::error::Error + Send + Sync>>>,
    layout: Layout,
    mut kept: Kept,
    mut keep: impl FnMut(&mut Kept, Item) -> io::Result<()> + Send + 'static,
) -> io::Result<(Kept, Summary)>
where
    Item: DeserializeOwned,
    Kept: Send + 'static,
    Summary: DeserializeOwned + Default + Send + 'static,
{
    // serde_json can only wait for more input by blocking, so it gets a thread.
    let (sender, chunks) = mpsc::channel(1);
    let parser = tokio::task::spawn_blocking(move || {
        let summary = parse(chunks, layout, |item| keep(&mut kept, item))?;
        Ok((kept, summary))
    });

    let mut body = std::pin::pin!(body);
    let mut total = Budget::new("the answer", layout.max_bytes);
    loop {
        let frame = tokio::select! {
            frame = body.frame() => frame,
            () = sender.closed() => None,
        };
        let Some(frame) = frame else { break };
        if let Ok(chunk) = frame.map_err(io::Error::other)?.into_data() {
            total.spend(chunk.len())?;
            // If the parser has stopped, its own result says why.
            let _ = sender.send(chunk).await;
        }
    }
    drop(sender);
    parser.await?
}

fn parse<Item: DeserializeOwned, Summary: DeserializeOwned + Default>(
    chunks: mpsc::Receiver<Bytes>,
    layout: Layout,
    mut keep: impl FnMut(Item) -> io::Result<()>,
) -> io::Result<Summary> {
    let fresh_budget = Budget::new("one item of the answer", layout.max_item_bytes);
    let item_budget = Cell::new(fresh_budget);
    let input = BufReader::new(ChunkReader { chunks, current: Bytes::new(), budget: &item_budget });
    let mut json = serde_json::Deserializer::from_reader(input);

    let mut refusal = None;
    let mut accept = |item| {
        item_budget.set(fresh_budget);
        refusal = keep(item).err();
        refusal.is_none()
    };
    let seeker = ListSeeker {
        path: layout.path,
        summary_key: Some(layout.summary_key),
        accept: &mut accept,
        summary: PhantomData,
    };
    let parsed = seeker.deserialize(&mut json);
    if let Some(refusal) = refusal {
        return Err(refusal);
    }
    let summary = parsed?;
    json.end()?;
    Ok(summary)
}

/// Makes the chunks of a body into the blocking reader that serde_json needs.
struct ChunkReader<'a> {
    chunks: mpsc::Receiver<Bytes>,
    current: Bytes,
    /// Renewed after each item.
    budget: &'a Cell<Budget>,
}

impl Read for ChunkReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.current.is_empty() {
            let Some(chunk) = self.chunks.blocking_recv() else { return Ok(0) };
            self.current = chunk;
        }
        let length = buffer.len().min(self.current.len());
        let mut budget = self.budget.get();
        budget.spend(length)?;
        self.budget.set(budget);
        self.current.copy_to_slice(&mut buffer[..length]);
        Ok(length)
    }
}

/// Follows `path` down to the list, and skips all else but the summary.
struct ListSeeker<'a, Item, Summary> {
    path: &'static [&'static str],
    summary_key: Option<&'static str>,
    /// Returns whether to go on.
    accept: &'a mut dyn FnMut(Item) -> bool,
    summary: PhantomData<Summary>,
}

impl<'de, Item: DeserializeOwned, Summary: DeserializeOwned + Default> DeserializeSeed<'de>
    for ListSeeker<'_, Item, Summary>
{
    type Value = Summary;

    fn deserialize<D: Deserializer<'de>>(self, json: D) -> Result<Summary, D::Error> {
        if self.path.is_empty() { json.deserialize_any(self) } else { json.deserialize_map(self) }
    }
}

impl<'de, Item: DeserializeOwned, Summary: DeserializeOwned + Default> Visitor<'de>
    for ListSeeker<'_, Item, Summary>
{
    type Value = Summary;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(if self.path.is_empty() { "a list" } else { "an object" })
    }

    fn visit_map<Map: MapAccess<'de>>(self, mut map: Map) -> Result<Summary, Map::Error> {
        let Some((&next_key, path)) = self.path.split_first() else {
            return Err(Error::custom("expected a list"));
        };
        let mut summary = Summary::default();
        let mut has_list = false;
        while let Some(key) = map.next_key::<String>()? {
            if key == next_key {
                let accept = &mut *self.accept;
                map.next_value_seed(ListSeeker::<_, ()> {
                    path,
                    summary_key: None,
                    accept,
                    summary: PhantomData,
                })?;
                has_list = true;
            } else if self.summary_key == Some(&key) {
                summary = map.next_value()?;
            } else {
                map.next_value::<IgnoredAny>()?;
            }
        }
        if has_list { Ok(summary) } else { Err(Error::missing_field(next_key)) }
    }

    fn visit_seq<List: SeqAccess<'de>>(self, mut list: List) -> Result<Summary, List::Error> {
        while let Some(item) = list.next_element()? {
            let is_accepted = (self.accept)(item);
            if !is_accepted {
                return Err(Error::custom("an item was refused"));
            }
        }
        Ok(Summary::default())
    }

    /// Go writes an empty list as `null`.
    fn visit_unit<E: Error>(self) -> Result<Summary, E> {
        Ok(Summary::default())
    }
}

#[cfg(test)]
mod tests {
    use http_body_util::Full;

    use super::*;

    const LAYOUT: Layout = Layout {
        path: &["data", "items"],
        summary_key: "note",
        max_item_bytes: 64 << 10,
        max_bytes: 1 << 20,
    };

    async fn lengths(json: String) -> io::Result<(Vec<usize>, String)> {
        let keep = |lengths: &mut Vec<usize>, text: String| {
            lengths.push(text.len());
            if text == "bad" { Err(io::Error::other("refused")) } else { Ok(()) }
        };
        read(Full::from(json), LAYOUT, Vec::new(), keep).await
    }

    fn answer(items: &[String]) -> String {
        serde_json::json!({"a": [{"items": 1}], "data": {"items": items}, "note": "n"}).to_string()
    }

    #[tokio::test]
    async fn only_the_list_and_the_summary_are_read() {
        let items = vec!["x".repeat(40_000); 20];
        assert_eq!(lengths(answer(&items)).await.unwrap(), (vec![40_000; 20], "n".into()));
    }

    #[tokio::test]
    async fn null_is_an_empty_list() {
        assert_eq!(
            lengths(r#"{"data": {"items": null}}"#.into()).await.unwrap(),
            Default::default()
        );
    }

    #[tokio::test]
    async fn an_answer_that_is_too_large_cut_short_or_of_another_form_is_an_error() {
        for (json, expected) in [
            (answer(&["x".repeat(90_000)]), "one item of the answer is over 64 KiB"),
            (answer(&vec!["x".repeat(40_000); 30]), "the answer is over 1 MiB"),
            (answer(&["bad".into(), "good".into()]), "refused"),
            (r#"{"data": {"items": ["a""#.into(), "EOF while parsing"),
            (r#"{"data": {}}"#.into(), "missing field `items`"),
            (r#"{"data": null}"#.into(), "expected an object"),
        ] {
            let error = lengths(json).await.unwrap_err().to_string();
            assert!(error.contains(expected), "{error}");
        }
    }
}
