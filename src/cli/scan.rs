//! `callward scan`: the output scanner as a filter.

use std::error::Error;
use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use serde::de::IntoDeserializer;
use serde::{Deserialize, Serialize};

use crate::protocol::json::{Document, Edits, JsonError, quote_string};
use crate::scan::{Detector, Finding, ScanContext, ScanSettings, Scanner, SettingError, is_text};

type CommandResult<T> = Result<T, ScanCommandError>;

#[derive(Debug, thiserror::Error)]
enum ScanCommandError {
    #[error("{}", .0.iter().map(ToString::to_string).collect::<Vec<_>>().join("; "))]
    Settings(Vec<SettingError>),
    #[error("cannot read {}: {cause}", path.display())]
    Open { path: PathBuf, cause: io::Error },
    #[error("line {line_number}: {cause}; --lines takes one JSON value a line, leave it out for text")]
    InvalidLine { line_number: u64, cause: JsonError },
    #[error("the input is not text and cannot be scanned; unpack it, or export it as CSV or JSON")]
    BinaryInput,
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Parse(#[from] JsonError),
    #[error(transparent)]
    Serialize(#[from] serde_json::Error),
}

/// The number of characters of a masked line that the listing shows on each side of the first mask.
const EXCERPT_CONTEXT_CHARS: usize = 60;
const MAX_EXCERPTS: usize = 100;

#[derive(clap::Args)]
pub struct Args {
    /// JSON or text; standard input if left out
    file: Option<PathBuf>,
    /// Read one JSON value a line, and write one line of findings and masked JSON for each
    #[arg(long)]
    lines: bool,
    /// Write the input with its findings masked, in place of the listing
    #[arg(long, conflicts_with = "lines")]
    mask: bool,
    /// The detectors to use [default: cn_resident_id,payment_card,cn_mobile,us_ssn,iban]
    #[arg(long, value_name = "NAME", value_delimiter = ',', value_parser = parse_detector)]
    detect: Vec<Detector>,
    /// The arguments of the call that gave this result; a label that appears in them suppresses no finding
    #[arg(long, value_name = "JSON")]
    arguments: Option<String>,
}

fn parse_detector(name: &str) -> Result<Detector, serde::de::value::Error> {
    Detector::deserialize(name.into_deserializer())
}

/// The findings and the masked form of one input, which `--lines` writes as JSON.
#[derive(Serialize)]
struct ScanOutput {
    findings: Vec<Finding>,
    masked: Option<String>,
}

pub fn run(args: Args) -> Result<ExitCode, Box<dyn Error + Send + Sync>> {
    let has_findings = scan_input(args)?;
    Ok(ExitCode::from(u8::from(has_findings)))
}

/// Scans the input that `args` names, prints the result, and returns whether there were findings.
fn scan_input(args: Args) -> CommandResult<bool> {
    let mut settings = ScanSettings::default();
    if !args.detect.is_empty() {
        settings.detect = args.detect;
    }
    let scanner = Scanner::new(settings).map_err(ScanCommandError::Settings)?;
    let context = ScanContext { arguments: args.arguments.as_deref().map(str::as_bytes), ..ScanContext::default() };
    let scan_document = |document: Document| {
        let report = scanner.scan_document(&document, &context);
        let unscannable = report.unscannable.map(|content| Finding { kind: "unscannable".into(), path: content.path });
        let masked = scanner.apply_masks(document, report.masking, Edits::default(), &context);
        let masked = masked.map(|masked| String::from_utf8_lossy(masked.bytes()).into_owned());
        ScanOutput { findings: report.findings.into_iter().chain(unscannable).collect(), masked }
    };
    let input: Box<dyn BufRead> = match args.file.filter(|file| file.as_os_str() != "-") {
        Some(path) => match File::open(&path) {
            Ok(file) => Box::new(BufReader::new(file)),
            Err(cause) => return Err(ScanCommandError::Open { path, cause }),
        },
        None => Box::new(io::stdin().lock()),
    };
    let mut out = BufWriter::new(io::stdout().lock());
    let found = if args.lines {
        scan_lines(input, &mut out, scan_document)?
    } else {
        scan_whole(input, &mut out, args.mask, scan_document)?
    };
    out.flush()?;
    Ok(found)
}

fn scan_lines(
    input: impl BufRead,
    out: &mut impl Write,
    scan_document: impl Fn(Document) -> ScanOutput,
) -> CommandResult<bool> {
    let mut found = false;
    for (line, line_number) in input.split(b'\n').zip(1u64..) {
        let mut line = line?;
        line.truncate(line.trim_ascii_end().len());
        if line.is_empty() {
            continue;
        }
        let document = Document::parse(line).map_err(|cause| ScanCommandError::InvalidLine { line_number, cause })?;
        let output = scan_document(document);
        found |= !output.findings.is_empty();
        serde_json::to_writer(&mut *out, &output)?;
        // The consumer may be waiting for this line before it writes the next input.
        out.write_all(b"\n").and_then(|()| out.flush())?;
    }
    Ok(found)
}

fn scan_whole(
    mut input: impl BufRead,
    out: &mut impl Write,
    mask: bool,
    scan_document: impl Fn(Document) -> ScanOutput,
) -> CommandResult<bool> {
    let mut bytes = Vec::new();
    input.read_to_end(&mut bytes)?;
    let text = String::from_utf8_lossy(&bytes);
    if !is_text(&bytes) && bytes.iter().any(|byte| byte.is_ascii_control() && !byte.is_ascii_whitespace()) {
        return Err(ScanCommandError::BinaryInput);
    }
    let output = match Document::parse(bytes.clone()) {
        Ok(document) => scan_document(document),
        Err(_) => {
            let output = scan_document(Document::parse(quote_string(&text))?);
            ScanOutput { masked: output.masked.map(|literal| serde_json::from_str(&literal)).transpose()?, ..output }
        }
    };
    match &output.masked {
        Some(masked) if mask => out.write_all(masked.as_bytes())?,
        None if mask => eprintln!("This cannot be masked safely. Run without --mask to see the findings."),
        _ => print_findings(&text, &output, out)?,
    }
    Ok(!output.findings.is_empty())
}

/// Prints the kinds and paths of the findings in `output`, and then each affected line of `text`, masked.
fn print_findings(text: &str, output: &ScanOutput, out: &mut impl Write) -> io::Result<()> {
    if output.findings.is_empty() {
        return writeln!(out, "Nothing found.");
    }
    for finding in &output.findings {
        let path = if finding.path == "$" { "" } else { &finding.path };
        writeln!(out, "{}", format!("{:<15} {path}", finding.kind).trim_end())?;
    }
    let Some(masked) = &output.masked else {
        return writeln!(out, "\nThis cannot be masked safely and would be blocked.");
    };
    let lines = text.trim_start_matches('\u{FEFF}').lines().zip(masked.trim_start_matches('\u{FEFF}').lines());
    let mut changed = lines.zip(1u64..).filter(|((line, masked), _)| line != masked);
    writeln!(out)?;
    for ((line, masked), number) in changed.by_ref().take(MAX_EXCERPTS) {
        let first = line.chars().zip(masked.chars()).take_while(|(original, other)| original == other).count();
        let excerpt = masked.chars().skip(first.saturating_sub(EXCERPT_CONTEXT_CHARS)).take(2 * EXCERPT_CONTEXT_CHARS);
        writeln!(
            out,
            "line {number}: {}",
            excerpt.filter(|character| *character == '\t' || !character.is_control()).collect::<String>().trim()
        )?;
    }
    match changed.count() {
        0 => Ok(()),
        more => writeln!(out, "and {more} more lines"),
    }
}
