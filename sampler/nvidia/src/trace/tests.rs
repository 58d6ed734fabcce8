use proptest::prelude::*;

use super::*;
use gpuwarden_sampler::Signal;

const LOG: &str = "\
timestamp, index, name, utilization.gpu [%], power.draw [W]
2026/07/03 22:10:46.100, 0, NVIDIA H200, 45 %, 677.71 W
2026/07/03 22:10:46.100, 1, NVIDIA H200, [Unknown Error], [N/A]
2026/07/03 22:10:46.600, 0, NVIDIA H200, 100 %, 700.15 W
2026/07/03 22:10:46.600, 1, NVIDIA H200, 0 %, 77.25 W
";

/// GPU, milliseconds, utilization and power.
type Seen = (usize, u128, Option<f64>, Option<f64>);

const ROWS: [Seen; 4] = [
    (0, 0, Some(0.45), Some(677.71)),
    (1, 0, None, None),
    (0, 500, Some(1.0), Some(700.15)),
    (1, 500, Some(0.0), Some(77.25)),
];

fn read(bytes: impl AsRef<[u8]>) -> Result<(Vec<Seen>, Vec<TraceWarning>), TraceError> {
    let mut trace = Trace::new(bytes.as_ref())?;
    let seen = |TraceRow { gpu, sample, .. }| {
        let value = |signal| sample.readings.value(signal);
        (gpu, sample.at.as_millis(), value(Signal::Utilization), value(Signal::Power))
    };
    let rows = trace.by_ref().map(|row| row.map(seen)).collect::<Result<_, _>>()?;
    Ok((rows, trace.warnings().to_vec()))
}

fn each_line(change: impl Fn(&str) -> String) -> String {
    LOG.lines().map(|line| change(line) + "\n").collect()
}

fn power_log(rows: &[(&str, &str)]) -> String {
    let rows = rows.iter().map(|(time, watts)| format!("2026/10/25 {time}, {watts}\n"));
    "timestamp, power.draw [W]\n".to_owned() + &rows.collect::<String>()
}

#[test]
fn a_log_reads_the_same_however_it_was_saved() {
    let (header, body) = LOG.split_once('\n').unwrap();
    let (first, rest) = body.split_once('\n').unwrap();
    let european = body.replace(", ", ";").replace('.', ",").replace("2026/07/03", "03.07.2026");
    let forms = [
        LOG.to_owned(),
        LOG.replace(" %", "").replace(" W", ""),
        LOG.replace('\n', "\r\n"),
        LOG.replace('\n', "\r"),
        LOG.trim_end().to_owned(),
        LOG.replace(", ", "\t"),
        LOG.to_uppercase(),
        LOG.replace(" NVIDIA H200", "\"NVIDIA,\nH200\""),
        format!("\u{feff}{LOG}\n \n,,,,\n"),
        format!("{LOG}\0\0\0\0"),
        format!("sep=,\nGPU log\nTimestamp,3 July\n\n{LOG}"),
        format!("{header}\n{first}\n{header}\n{rest}"),
        format!("{}\n{european}", header.replace(", ", ";")),
        each_line(|line| format!("\"{}\"", line.replace(", ", "\",\""))),
        each_line(|line| format!("\"{line}\"")),
        each_line(|line| format!("{line},,")),
        each_line(|line| line.rsplit(", ").collect::<Vec<_>>().join(",")),
    ];
    for form in forms {
        assert_eq!(read(&form).expect(&form), (ROWS.to_vec(), vec![]), "{form}");
    }
    let utf16: Vec<u8> =
        format!("\u{feff}{LOG}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_eq!(read(utf16).unwrap().0, ROWS);
}

#[test]
fn excels_minutes_and_seconds_are_read_with_a_warning() {
    let (rows, warnings) = read(LOG.replace("2026/07/03 22:", "").replace("00, ", ", ")).unwrap();
    assert_eq!(rows, ROWS);
    assert!(warnings[0].message.contains("lost their date"));
}

#[test]
fn a_last_line_cut_anywhere_is_skipped_and_named() {
    for log in [LOG.to_owned(), LOG.replace(" W", "")] {
        let last_line = log.trim_end().rfind('\n').unwrap() + 1;
        for end in last_line + 1..log.trim_end().len() {
            let (rows, warnings) = read(&log[..end]).unwrap();
            assert_eq!((&rows[..], warnings[0].line), (&ROWS[..3], 5), "{}", &log[..end]);
        }
    }
}

#[test]
fn a_logger_that_was_killed_and_started_again_loses_only_the_broken_line() {
    let again = "timestamp, power.draw [W], index\n2026/07/03 22:10:50.100, 80.00 W, 1\n";
    for stump in ["2026/07/03 22:10:47.100, 0, NVI", "2026/07/03 22:10:47.100, 0\n"] {
        let (rows, warnings) = read(format!("{LOG}{stump}{again}")).unwrap();
        assert_eq!((&rows[4..], warnings[0].line), (&[(1, 4000, None, Some(80.0))][..], 6));
    }
}

#[test]
fn instant_power_wins_where_it_is_known() {
    let log = "timestamp, power.draw [W], power.draw.instant [W], power.draw.average [W]\n\
               2026/07/03 22:10:46.100, 1, 2, 3\n2026/07/03 22:10:46.200, 1, [N/A], 3\n";
    let power: Vec<_> = read(log).unwrap().0.iter().map(|row| row.3).collect();
    assert_eq!(power, [Some(2.0), Some(1.0)]);
}

#[test]
fn unnamed_gpus_are_told_apart_by_their_rhythm() {
    let times: Vec<_> = (0..30).map(|n| format!("10:00:{:02}.{:03}", n / 3, n % 3 * 2)).collect();
    let log = power_log(&times.iter().map(|time| (&**time, "70.00")).collect::<Vec<_>>());
    let (rows, warnings) = read(&log).unwrap();
    assert!(rows.iter().enumerate().all(|(n, row)| row.0 == n % 3));
    assert!(warnings[0].message.contains("3 GPUs"));
    assert_eq!(Trace::new(log.as_bytes()).unwrap().interval(), Duration::from_secs(1));
}

#[test]
fn unnamed_gpus_with_no_rhythm_are_read_as_one_with_a_warning() {
    let rows: Vec<_> = (0..80)
        .map(|n| (format!("10:00:00.{:03}", n * 12), format!("{}.00", 70 + n % 8 * 50)))
        .collect();
    let rows: Vec<_> = rows.iter().map(|(time, watts)| (&**time, &**watts)).collect();
    assert!(read(power_log(&rows)).unwrap().1[0].message.contains("may be of several"));
}

#[test]
fn a_gpu_is_its_uuid_unless_that_is_missing_or_blanked() {
    let gpus = |rows: &[(u32, &str)]| {
        let row = |&(index, digit): &(u32, &str)| {
            let uuid =
                if digit.is_empty() { "[N/A]".into() } else { format!("GPU-{}", digit.repeat(36)) };
            format!("2026/07/03 10:00:00.000, {index}, {uuid}, 70\n")
        };
        let log = "timestamp, index, uuid, power.draw\n".to_owned()
            + &rows.iter().map(row).collect::<String>();
        read(log).unwrap().0.iter().map(|row| row.0).collect::<Vec<_>>()
    };
    assert_eq!(gpus(&[(0, "1"), (1, "2"), (0, ""), (0, "2"), (0, "3")]), [0, 1, 0, 1, 2]);
    assert_eq!(gpus(&[(0, "0"), (1, "0"), (0, "0")]), [0, 1, 0]);
}

#[test]
fn one_counter_never_stands_in_for_another_and_three_decimals_are_not_thousands() {
    let log = "timestamp;power.draw;ecc.errors.corrected.volatile.total;ecc.errors.corrected.volatile.dram\n\
           2026/07/03 10:00:00.000;300.120;3.000;1\n2026/07/03 10:00:01.000;300.120;[N/A];1\n";
    let count = |row: Result<TraceRow, _>| row.unwrap().sample.readings.value(Signal::EccCorrected);
    assert_eq!(
        Trace::new(log.as_bytes()).unwrap().map(count).collect::<Vec<_>>(),
        [Some(3.0), None]
    );
}

#[test]
fn the_end_of_summer_time_adds_no_time() {
    let log = power_log(&[("02:59:59.000", "1"), ("02:00:00.000", "1"), ("02:00:01.000", "1")]);
    let (rows, warnings) = read(log).unwrap();
    assert_eq!(rows.iter().map(|row| row.1).collect::<Vec<_>>(), [0, 0, 1000]);
    assert_eq!(warnings[0].line, 3);
}

#[test]
fn blank_markers_and_driver_complaints_are_left_out_and_named() {
    let log = LOG.replace("700.15 W\n", "4294967.30 W\nUnable to determine the device handle\n");
    let (rows, warnings) = read(log).unwrap();
    assert_eq!((rows.len(), rows[2].3), (4, None));
    assert_eq!(warnings.iter().map(|warning| warning.line).collect::<Vec<_>>(), [4, 5]);
}

#[test]
fn errors_name_the_line_and_the_cause() {
    let body = LOG.split_once('\n').unwrap().1;
    for (log, message) in [
        (String::new(), "the file is empty"),
        ("PK\x03\x04".into(), "save it as CSV"),
        (body.into(), "line 1: no header"),
        ("timestamp\n1688840908467478\n".into(), "line 1: the header names no GPU reading"),
        ("index, power.draw [W]\n0, 1\n".into(), "line 1: the header has no timestamp"),
        (power_log(&[]), "no complete row"),
        (LOG.replace("[W]", "[kW]"), "line 1: column power.draw is in \"kW\""),
        (LOG.replace("700.15", "lots"), "line 4: power.draw \"lots W\" is not a number"),
        (LOG.replace("700.15", "700,15"), "line 4: 6 cells, but the header has 5"),
        (LOG.replace(", 700.15 W", "").replace('\n', "\r\n\r\n"), "line 7: 4 cells"),
        (LOG.replace("46.600, 0", "4x, 0"), "line 4: timestamp"),
        (
            power_log(&[("10:00", "1"), ("10:00", "2")]),
            "line 3: the timestamps have lost their seconds",
        ),
        (
            power_log(&[("10:00:03", "1"), ("10:00:02", "1"), ("10:00:01", "1")]),
            "line 4: the rows are not in order",
        ),
        (format!("{LOG}{}", "x".repeat(100_000)), "line 6: over 64 KiB"),
    ] {
        let error = read(&log).expect_err(message).to_string();
        assert!(error.contains(message), "{error}");
    }
}

proptest! {
    #[test]
    fn fuzz_a_damaged_log_never_runs_backwards(log in gpuwarden_harness::damaged([LOG])) {
        let rows = read(log).map(|(rows, _)| rows).unwrap_or_default();
        for gpu in 0..rows.len() {
            prop_assert!(rows.iter().filter(|row| row.0 == gpu).is_sorted_by_key(|row| row.1));
        }
    }
}
