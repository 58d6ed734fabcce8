//! Splits the kubelet's answers into protobuf fields as they arrive.

use std::io;
use std::str::Utf8Error;

use gpuwarden_io::input::{Budget, too_large};
use prost::encoding::{WireType, decode_key, decode_varint};

const MAX_REPLY_BYTES: usize = 64 << 20;
const MAX_ITEM_BYTES: usize = 16 << 20;

/// Each gRPC message follows a byte for its compression and four for its length.
pub(super) const FRAME_BYTES: usize = 5;

/// A field's key and length take no more than this.
const MAX_FIELD_HEAD_BYTES: usize = 15;

#[derive(Debug, thiserror::Error)]
pub(super) enum DecodeError {
    #[error(transparent)]
    TooLarge(#[from] io::Error),
    #[error(transparent)]
    NotText(#[from] Utf8Error),
    #[error("its answer is damaged")]
    Damaged,
    #[error("its answer is empty or cut short")]
    CutShort,
}

pub(super) type Result<T> = std::result::Result<T, DecodeError>;

/// An answer whose field 1 is a long list.
pub(super) struct ItemStream {
    unread: Vec<u8>,
    /// Whether the bytes before the message have been skipped.
    has_begun: bool,
    received: Budget,
}

impl ItemStream {
    pub(super) fn new() -> Self {
        let received = Budget::new("its answer", MAX_REPLY_BYTES);
        Self { unread: Vec::new(), has_begun: false, received }
    }

    /// Gives `on_item` each item that has wholly arrived with this chunk.
    pub(super) fn add(
        &mut self,
        chunk: &[u8],
        mut on_item: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        self.received.spend(chunk.len())?;
        self.unread.extend_from_slice(chunk);
        let mut rest = &self.unread[..];

        if !self.has_begun && rest.len() >= FRAME_BYTES {
            self.has_begun = true;
            rest = &rest[FRAME_BYTES..];
        }
        while self.has_begun
            && let Some(field) = take_field(&mut rest)?
        {
            if let (1, item) = field {
                on_item(item)?;
            }
        }
        if rest.len() > MAX_ITEM_BYTES {
            return Err(too_large("one pod of its answer", MAX_ITEM_BYTES).into());
        }

        let used = self.unread.len() - rest.len();
        self.unread.drain(..used);
        Ok(())
    }

    pub(super) fn finish(self) -> Result<()> {
        if self.has_begun && self.unread.is_empty() { Ok(()) } else { Err(DecodeError::CutShort) }
    }
}

/// The fields of a whole message, each as its number and its bytes. It ends after an error.
pub(super) fn fields(mut message: &[u8]) -> impl Iterator<Item = Result<(u32, &[u8])>> {
    std::iter::from_fn(move || {
        if message.is_empty() {
            return None;
        }
        if let Ok(Some(field)) = take_field(&mut message) {
            return Some(Ok(field));
        }
        message = &[];
        Some(Err(DecodeError::Damaged))
    })
}

/// Takes the first field off `bytes`. `None`, with nothing taken, if not all of it is there yet.
fn take_field<'a>(bytes: &mut &'a [u8]) -> Result<Option<(u32, &'a [u8])>> {
    let mut rest = *bytes;
    let (number, length) = match take_field_head(&mut rest) {
        Some(head) => head,
        None if bytes.len() < MAX_FIELD_HEAD_BYTES => return Ok(None),
        None => return Err(DecodeError::Damaged),
    };
    let Some((value, rest)) = rest.split_at_checked(length) else { return Ok(None) };
    *bytes = rest;
    Ok(Some((number, value)))
}

/// The field's number, and how many of its bytes follow.
fn take_field_head(bytes: &mut &[u8]) -> Option<(u32, usize)> {
    let (number, wire_type) = decode_key(bytes).ok()?;
    let length = match wire_type {
        WireType::LengthDelimited => decode_varint(bytes).ok()?.try_into().ok()?,
        WireType::Varint => {
            decode_varint(bytes).ok()?;
            0
        }
        WireType::SixtyFourBit => 8,
        WireType::ThirtyTwoBit => 4,
        // proto3 has no groups.
        WireType::StartGroup | WireType::EndGroup => return None,
    };
    Some((number, length))
}
