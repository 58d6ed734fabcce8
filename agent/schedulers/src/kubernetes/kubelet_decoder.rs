//! Decodes the kubelet's list of devices as it arrives, and keeps only what may be a GPU.
//!
//! Some plugins have a device for each mebibyte of a GPU, so a pod is not decoded whole. The field
//! numbers are those of `podresources/v1/api.proto`.

use std::io;
use std::str::Utf8Error;

use gpuwarden_io::input::{Budget, footprint, too_large};
use prost::encoding::{WireType, decode_key, decode_varint};

use super::pod_resources::{
    ClaimedDevice, ContainerResources, PluginDevices, PodResources, ResourceClaim,
};

const MAX_REPLY_BYTES: usize = 64 << 20;
const MAX_POD_BYTES: usize = 16 << 20;
const MAX_KEPT_BYTES: usize = 8 << 20;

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

type Result<T> = std::result::Result<T, DecodeError>;

pub(super) struct Decoder<'a> {
    /// Further names of resources that mean GPUs.
    gpu_resources: &'a [String],
    unread: Vec<u8>,
    /// Whether the bytes before the message have been skipped.
    has_begun: bool,
    received: Budget,
    kept: Budget,
    pods: Vec<PodResources>,
}

impl<'a> Decoder<'a> {
    pub(super) fn new(gpu_resources: &'a [String]) -> Self {
        Self {
            gpu_resources,
            unread: Vec::new(),
            has_begun: false,
            received: Budget::new("its answer", MAX_REPLY_BYTES),
            kept: Budget::new("its list of pods and GPUs", MAX_KEPT_BYTES),
            pods: Vec::new(),
        }
    }

    pub(super) fn add(&mut self, chunk: &[u8]) -> Result<()> {
        self.received.spend(chunk.len())?;
        let mut unread = std::mem::take(&mut self.unread);
        unread.extend_from_slice(chunk);
        let mut rest = &unread[..];

        if !self.has_begun && rest.len() >= FRAME_BYTES {
            self.has_begun = true;
            rest = &rest[FRAME_BYTES..];
        }
        if self.has_begun {
            self.take_pods(&mut rest)?;
        }
        if rest.len() > MAX_POD_BYTES {
            return Err(too_large("one pod of its answer", MAX_POD_BYTES).into());
        }

        let used = unread.len() - rest.len();
        unread.drain(..used);
        self.unread = unread;
        Ok(())
    }

    /// Takes the pods that have wholly arrived off `bytes`.
    fn take_pods(&mut self, bytes: &mut &[u8]) -> Result<()> {
        while let Some(field) = take_field(bytes)? {
            if let (1, message) = field {
                let pod = self.pod(message)?;
                self.pods.push(pod);
            }
        }
        Ok(())
    }

    pub(super) fn finish(self) -> Result<Vec<PodResources>> {
        if !self.has_begun || !self.unread.is_empty() {
            return Err(DecodeError::CutShort);
        }
        Ok(self.pods)
    }

    fn text(&mut self, bytes: &[u8]) -> Result<String> {
        let text = str::from_utf8(bytes)?;
        self.kept.spend(footprint(text))?;
        Ok(text.into())
    }

    fn pod(&mut self, message: &[u8]) -> Result<PodResources> {
        self.kept.spend(size_of::<PodResources>())?;
        let mut pod = PodResources::default();
        for field in fields(message) {
            match field? {
                (1, name) => pod.name = self.text(name)?,
                (2, namespace) => pod.namespace = self.text(namespace)?,
                (3, container) => pod.containers.extend(self.container(container)?),
                _ => {}
            }
        }
        Ok(pod)
    }

    /// `None` if it has no device that may be a GPU, and no claim.
    fn container(&mut self, message: &[u8]) -> Result<Option<ContainerResources>> {
        let mut container = ContainerResources::default();
        let mut name: &[u8] = &[];
        for field in fields(message) {
            match field? {
                (1, value) => name = value,
                (2, devices) => container.devices.extend(self.plugin_devices(devices)?),
                (5, claim) => container.claims.push(self.claim(claim)?),
                _ => {}
            }
        }
        if container.devices.is_empty() && container.claims.is_empty() {
            return Ok(None);
        }
        container.name = self.text(name)?;
        Ok(Some(container))
    }

    fn plugin_devices(&mut self, message: &[u8]) -> Result<Option<PluginDevices>> {
        let resource = fields(message).flatten().find(|(number, _)| *number == 1);
        let resource = resource.map_or(&[][..], |(_, name)| name);
        let may_be_gpu = resource.starts_with(b"nvidia.com/")
            || self.gpu_resources.iter().any(|name| name.as_bytes() == resource);
        if !may_be_gpu {
            return Ok(None);
        }
        let mut ids = Vec::new();
        for field in fields(message) {
            if let (2, id) = field? {
                ids.push(self.text(id)?);
            }
        }
        Ok(Some(PluginDevices { resource: self.text(resource)?, ids }))
    }

    fn claim(&mut self, message: &[u8]) -> Result<ResourceClaim> {
        self.kept.spend(size_of::<ResourceClaim>())?;
        let mut claim = ResourceClaim::default();
        for field in fields(message) {
            match field? {
                (2, name) => claim.name = self.text(name)?,
                (4, device) => claim.devices.push(self.claimed_device(device)?),
                _ => {}
            }
        }
        Ok(claim)
    }

    fn claimed_device(&mut self, message: &[u8]) -> Result<ClaimedDevice> {
        self.kept.spend(size_of::<ClaimedDevice>())?;
        let mut device = ClaimedDevice::default();
        for field in fields(message) {
            match field? {
                (2, driver) => device.driver = self.text(driver)?,
                (3, pool) => device.pool = self.text(pool)?,
                (4, name) => device.name = self.text(name)?,
                _ => {}
            }
        }
        Ok(device)
    }
}

/// The fields of a whole message, each as its number and its bytes. It ends after an error.
fn fields(mut message: &[u8]) -> impl Iterator<Item = Result<(u32, &[u8])>> {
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

#[cfg(test)]
mod tests {
    use super::*;

    fn field(number: u32, value: impl AsRef<[u8]>) -> Vec<u8> {
        let mut bytes = Vec::new();
        prost::encoding::bytes::encode(number, &value.as_ref().to_vec(), &mut bytes);
        bytes
    }

    fn decode(message: &[u8], chunk_bytes: usize) -> Result<Vec<PodResources>> {
        let mut decoder = Decoder::new(&[]);
        for chunk in [&[0; FRAME_BYTES], message].concat().chunks(chunk_bytes) {
            decoder.add(chunk)?;
        }
        decoder.finish()
    }

    fn pod_with_other_devices(count: usize) -> Vec<u8> {
        let devices = |resource, id| field(2, [field(1, resource), field(2, id)].concat());
        let cpu_id = vec![3 << 3, 7];
        let container = [
            field(1, "main"),
            devices("example.com/memory", "1").repeat(count),
            cpu_id,
            devices("nvidia.com/gpu", "GPU-1"),
        ];
        field(1, [field(1, "train"), field(2, "lab"), field(3, container.concat())].concat())
    }

    #[test]
    fn only_gpus_are_kept_however_the_answer_is_split() {
        let expected = PodResources::with("train", "nvidia.com/gpu", &["GPU-1"]);
        for chunk_bytes in 1..40 {
            let pods = decode(&pod_with_other_devices(9).repeat(2), chunk_bytes);
            assert_eq!(pods.unwrap(), vec![expected.clone(); 2]);
        }
        assert_eq!(decode(&pod_with_other_devices(200_000), 16 << 10).unwrap(), [expected]);
    }

    #[test]
    fn an_answer_that_is_too_large_or_cut_short_is_refused() {
        for (message, expected) in [
            (field(1, "").repeat(200_000), "its list of pods and GPUs is over 8 MiB"),
            (field(1, vec![0; 17 << 20]), "one pod of its answer is over 16 MiB"),
            (field(9, vec![0; 1 << 20]).repeat(65), "its answer is over 64 MiB"),
            (pod_with_other_devices(1)[..30].to_vec(), "its answer is empty or cut short"),
            (field(1, [0xff; 20]), "its answer is damaged"),
        ] {
            assert_eq!(decode(&message, 16 << 10).unwrap_err().to_string(), expected);
        }
    }
}
