//! A fake GPU node in a temporary folder: the driver library, its state, and a `/proc`.

use std::fs;
use std::ops::Deref;
use std::path::{Path, PathBuf};

use fake_nvml::{Node, STATE_FILE};
use tempfile::TempDir;

pub const MIB: u64 = 1024 * 1024;

pub struct FakeNode {
    folder: TempDir,
    node: &'static Node,
}

impl Deref for FakeNode {
    type Target = Node;
    fn deref(&self) -> &Node {
        self.node
    }
}

impl FakeNode {
    /// Healthy, resting H100s whose minors run opposite to their indexes.
    pub fn new(gpus: usize) -> Self {
        let node = Self::without_library(gpus);
        node.install_library();
        node
    }

    /// The same, before the driver's folder exists.
    pub fn without_library(gpus: usize) -> Self {
        let folder = TempDir::new().unwrap();
        fs::create_dir(folder.path().join("proc")).unwrap();
        fs::create_dir(folder.path().join("staged")).unwrap();
        let node = Node::map(&folder.path().join("staged").join(STATE_FILE)).unwrap();
        node.set_driver_version([580, 105, 8]);
        node.gpu_count.set(gpus as u64);
        for (index, gpu) in node.gpus[..gpus].iter().enumerate() {
            gpu.minor.set((gpus - 1 - index) as u64);
            gpu.instant_milliwatts.set(100_000);
            gpu.average_milliwatts.set(99_000);
            gpu.limit_milliwatts.set(700_000);
            gpu.energy_millijoules.set(5_000_000_000);
            gpu.memory_total_bytes.set(81_559 * MIB);
            gpu.memory_reserved_bytes.set(480 * MIB);
            gpu.celsius.set(29);
            gpu.memory_celsius.set(37);
            gpu.sm_megahertz.set(345);
            gpu.memory_megahertz.set(2_619);
            gpu.throttle_mask.set(0x1);
        }
        Self { folder, node }
    }

    pub fn install_library(&self) {
        // Cargo builds the library beside every test that depends on this crate.
        let built = std::env::current_exe().unwrap().with_file_name("libfake_nvml.so");
        assert!(built.exists(), "{} has not been built", built.display());
        let staged = self.path().join("staged");
        std::os::unix::fs::symlink(built, staged.join("libnvidia-ml.so.1")).unwrap();
        fs::rename(staged, self.library_folder()).unwrap();
    }

    pub fn path(&self) -> &Path {
        self.folder.path()
    }

    /// For `LD_LIBRARY_PATH`.
    pub fn library_folder(&self) -> PathBuf {
        self.path().join("lib")
    }

    /// For loading into the test's own process, which can hold only one fake node.
    pub fn library(&self) -> PathBuf {
        self.library_folder().join("libnvidia-ml.so.1")
    }

    pub fn proc_folder(&self) -> PathBuf {
        self.path().join("proc")
    }

    /// Puts a process into the node's `/proc`, in place of any other with that pid.
    pub fn start_process(&self, pid: u32, start_time: u64, uid: u32, cgroup: &str) {
        let folder = self.proc_folder().join(pid.to_string());
        fs::create_dir_all(&folder).unwrap();
        let stat =
            format!("{pid} (train) (x) S 1{} {start_time}{}\n", " 0".repeat(17), " 0".repeat(30));
        let status = format!("Name:\ttrain\nUid:\t{uid}\t0\t0\t0\n");
        for (name, text) in [("cgroup", cgroup), ("status", &status), ("stat", &stat)] {
            fs::write(folder.join("new"), text).unwrap();
            fs::rename(folder.join("new"), folder.join(name)).unwrap();
        }
    }

    pub fn end_process(&self, pid: u32) {
        fs::remove_dir_all(self.proc_folder().join(pid.to_string())).unwrap();
    }
}
