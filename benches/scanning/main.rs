//! How long reading and scanning a result takes, as a multiple of serde_json parsing it into a `Value`.
//!
//! `cargo bench --bench scanning [-- FILE…]`. Each file is also measured, as the text of a result.

use std::error::Error;
use std::hint::black_box;
use std::time::Instant;

use bytes::Bytes;
use callward::protocol::json::{Document, quote_string};
use callward::scan::{LogMasker, ScanContext, Scanner};
use serde_json::Value;

#[global_allocator]
static ALLOCATOR: tikv_jemallocator::Jemalloc = tikv_jemallocator::Jemalloc;

const SIZE: usize = 64 << 10;

/// A xorshift generator, so that every run measures the same bytes.
struct Xorshift(u64);

impl Xorshift {
    fn next_below(&mut self, limit: u64) -> u64 {
        self.0 ^= self.0 << 13;
        self.0 ^= self.0 >> 7;
        self.0 ^= self.0 << 17;
        self.0 % limit
    }

    /// Returns `prefix` followed by `count` random digits.
    fn generate_digits(&mut self, prefix: &str, count: usize) -> String {
        format!("{prefix}{:0count$}", self.next_below(10u64.pow(count as u32)))
    }

    fn choose_one<'a>(&mut self, choices: &[&'a str]) -> &'a str {
        choices.get(self.next_below(choices.len() as u64) as usize).copied().unwrap_or_default()
    }
}

fn repeat_until_size(size: usize, separator: &str, mut piece: impl FnMut(&mut Xorshift) -> String) -> String {
    let mut random = Xorshift(0x9E37_79B9_7F4A_7C15);
    let mut text = piece(&mut random);
    while text.len() < size {
        text.extend([separator, &piece(&mut random)]);
    }
    text
}

fn build_text_result(text: &str) -> String {
    format!(r#"{{"jsonrpc":"2.0","id":1,"result":{{"content":[{{"type":"text","text":{}}}]}}}}"#, quote_string(text))
}

fn build_structured_result(json: &str) -> String {
    format!(r#"{{"jsonrpc":"2.0","id":1,"result":{{"content":[],"structuredContent":{{"rows":{json}}}}}}}"#)
}

fn generate_ledger(size: usize) -> String {
    let row = |random: &mut Xorshift| {
        let (order, day, amount) =
            (random.generate_digits("SO7", 11), random.next_below(10), random.next_below(10_000_000) as f64 / 100.0);
        let memo = random.choose_one(&["差旅报销", "office supplies", "工资发放", "quarterly fee"]);
        format!(
            r#"{{"order_no": "{order}", "booked": "2026-03-1{day}T09:30:00Z", "amount": {amount}, "memo": "{memo}"}}"#
        )
    };
    format!("[{}]", repeat_until_size(size, ", ", row))
}

fn generate_chinese_prose() -> String {
    let clauses = [
        "本季度营业收入同比增长12%，",
        "董事会审议通过了相关议案。",
        "详见第3节：风险提示；",
        "公司将继续加大研发投入。\n",
    ];
    repeat_until_size(SIZE, "", |random| random.choose_one(&clauses).to_owned())
}

/// Every cell is a long number, and one row in five holds one that would pass for a card.
fn generate_order_row(random: &mut Xorshift) -> [String; 4] {
    [
        random.generate_digits("62", 16),
        random.generate_digits("7", 8),
        random.generate_digits("179", 10),
        random.generate_digits("4", 15),
    ]
}

fn build_cases() -> Vec<(String, String)> {
    let table = |header: &str| {
        format!("{header}\n{}", repeat_until_size(SIZE, "\n", |random| generate_order_row(random).join(",")))
    };
    let records = repeat_until_size(SIZE, ",", |random| {
        let [order, amount, time, transaction] = generate_order_row(random);
        format!(r#"{{"order_no":"{order}","amount_fen":{amount},"ts_ms":{time},"txn_id":"{transaction}"}}"#)
    });
    let prices = repeat_until_size(SIZE, "\n", |random| {
        let [open, close] = [(); 2].map(|()| random.next_below(100_000) as f64 / 100.0);
        format!("2026-03-{:02},{open},{close},{}", 1 + random.next_below(28), random.next_below(100_000_000))
    });
    let sales = repeat_until_size(SIZE, "\n", |random| {
        let first = (1 + random.next_below(9)).to_string();
        let (order, day, amount) = (
            random.generate_digits(&first, 15),
            10 + random.next_below(18),
            random.next_below(10_000_000) as f64 / 100.0,
        );
        format!(
            "{order},2026-03-{day},{},{amount},{}",
            random.generate_digits("C", 6),
            random.choose_one(&["paid", "shipped", "open"])
        )
    });
    let accounts = repeat_until_size(SIZE, "\n", |random| {
        let (id, created, tracking) =
            (random.generate_digits("3", 8), random.generate_digits("17", 8), random.generate_digits("7", 11));
        format!(
            "{id},{created},{},{},{tracking}",
            random.generate_digits("202603", 12),
            random.next_below(100_000_000) as f64 / 100.0
        )
    });
    let matrix =
        repeat_until_size(SIZE, "\n", |random| [(); 16].map(|()| random.next_below(1000).to_string()).join(" "));
    let log = repeat_until_size(SIZE, "\n", |random| {
        let (host, order, trace) =
            (random.next_below(256), random.generate_digits("5", 9), [(); 2].map(|()| random.next_below(u64::MAX)));
        let trace = trace.map(|half| format!("{half:016x}")).concat();
        format!("2026-03-14T09:30:00.125Z INFO 10.0.3.{host} GET /api/v2/orders/{order} 200 trace={trace}")
    });
    let rows = |layout: &str, separator| {
        repeat_until_size(SIZE, separator, |random| {
            let cells = [
                random.generate_digits("3", 8),
                random.generate_digits("5", 15),
                (random.next_below(10_000_000) as f64 / 100.0).to_string(),
            ];
            ["@id", "@order", "@amount"]
                .iter()
                .zip(&cells)
                .fold(layout.to_owned(), |row, (name, cell)| row.replace(name, cell))
        })
    };
    let markdown = format!("| id | order_no | amount |\n|---|---|---|\n{}", rows("| @id | @order | @amount |", "\n"));
    let html = rows("<tr><td>@id</td><td>@order</td><td>@amount</td></tr>", "\n");
    let code = [include_str!("../../src/protocol/json/read.rs"), include_str!("make_corpus.py")].concat();
    [
        ("ledger, 1 KB", build_text_result(&generate_ledger(1 << 10))),
        ("ledger, 64 KB", build_text_result(&generate_ledger(SIZE))),
        ("ledger, structured", build_structured_result(&generate_ledger(SIZE))),
        ("English prose", build_text_result(include_str!("../../LICENSE"))),
        ("Chinese prose", build_text_result(&generate_chinese_prose())),
        ("code", build_text_result(&code)),
        ("server log", build_text_result(&log)),
        ("rows of small numbers", build_text_result(&matrix)),
        ("CSV of prices", build_text_result(&prices)),
        ("CSV of sales", build_text_result(&format!("order_no,date,customer,amount,status\n{sales}"))),
        ("CSV of nine-digit IDs", build_text_result(&format!("id,created,order_id,amount,tracking\n{accounts}"))),
        ("IDs and orders, Markdown", build_text_result(&markdown)),
        (
            "the same, HTML",
            build_text_result(&format!("<table><tr><th>id</th><th>order_no</th><th>amount</th></tr>\n{html}")),
        ),
        ("the same, key=value", build_text_result(&rows("id=@id order_no=@order amount=@amount", "\n"))),
        ("the same, Python tuples", build_text_result(&format!("[{}]", rows("(@id, '@order', @amount)", ", ")))),
        ("CSV of card-like numbers", build_text_result(&table("order_no,amount_fen,ts_ms,txn_id"))),
        ("the same, unknown header", build_text_result(&table("c1,c2,c3,c4"))),
        ("the same, JSON in text", build_text_result(&format!("[{records}]"))),
        ("the same, Python repr", build_text_result(&format!("[{records}]").replace('"', "'"))),
        ("the same, structured", build_structured_result(&format!("[{records}]"))),
    ]
    .map(|(name, message)| (name.to_owned(), message))
    .into()
}

/// Returns the nanoseconds for one run of each of `jobs`. The minimum of many samples is least affected by other load.
fn measure_best_times<const N: usize>(runs: usize, jobs: [&dyn Fn(); N]) -> [f64; N] {
    let mut best = [f64::MAX; N];
    for _ in 0..150 {
        for (job, best) in jobs.iter().zip(&mut best) {
            let start = Instant::now();
            (0..runs).for_each(|_| job());
            *best = best.min(start.elapsed().as_nanos() as f64 / runs as f64);
        }
    }
    best
}

fn main() -> Result<(), Box<dyn Error>> {
    let mut cases = build_cases();
    for file in std::env::args().skip(1).filter(|argument| !argument.starts_with("--")) {
        cases.push((file.clone(), build_text_result(&std::fs::read_to_string(file)?)));
    }
    let (scanner, context) = (Scanner::default(), ScanContext::default());
    println!("{:<26} {:>7} {:>9} {:>12} {:>6} {:>6}", "result", "bytes", "scan µs", "read+scan µs", "MB/s", "ratio");
    for (name, message) in cases {
        let bytes = Bytes::from(message);
        let document = Document::parse(bytes.clone())?;
        let scan = |document: &Document| scanner.scan_document(document, &context).is_clean();
        let [baseline, scanning, both] = measure_best_times(
            1 + SIZE / bytes.len(),
            [&|| drop(black_box(serde_json::from_slice::<Value>(&bytes))), &|| _ = black_box(scan(&document)), &|| {
                _ = black_box(Document::parse(bytes.clone()).map(|document| scan(&document)))
            }],
        );
        let (size, note) = (bytes.len(), if scan(&document) { "" } else { "  (has findings)" });
        let (speed, ratio) = (size as f64 * 1e3 / both, both / baseline);
        println!("{name:<26} {size:>7} {:>9.2} {:>12.2} {speed:>6.0} {ratio:>6.2}{note}", scanning / 1e3, both / 1e3);
    }

    let masker = LogMasker::new(|_| [0; 32]);
    let arguments = Document::parse(r#"{"account_id":"A-1001","currency":"CNY","limit":20}"#)?;
    let [short, long, object] = measure_best_times(
        200,
        [
            &|| drop(black_box(masker.mask_text(black_box("alice")))),
            &|| drop(black_box(masker.mask_text(black_box("get_bank_balance")))),
            &|| {
                masker.redact_arguments(
                    arguments.root(),
                    &Default::default(),
                    4096,
                    black_box(&mut Vec::with_capacity(128)),
                );
            },
        ],
    );
    println!("log masking: a user name {short:.0} ns, a tool name {long:.0} ns, three arguments {object:.0} ns");
    Ok(())
}
