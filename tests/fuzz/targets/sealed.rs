//! A sealed value opens only unchanged, in its own context and under a secret that sealed it.
#![no_main]

use std::sync::LazyLock;

use callward::crypto::{Sealer, Secret};

/// Before a change of secret, while both are known, and after.
static SEALERS: LazyLock<[Sealer; 3]> = LazyLock::new(|| {
    let [old, new] = (*b"ab").map(|byte| Secret::new(&[byte; 32]).unwrap());
    [Sealer::new([&old]), Sealer::new([&new, &old]), Sealer::new([&new])]
});

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let Some((&[at, flip], data)) = data.split_first_chunk() else { return };
    let [before, during, after] = &*SEALERS;
    let mut fields = data.splitn(3, |byte| *byte == b'\n');
    let [context, other, value] = std::array::from_fn(|_| fields.next().unwrap_or_default());
    let [context, other] = [context, other].map(|parts| parts.split(|byte| *byte == b',').collect::<Vec<_>>());

    let sealed = before.seal_text(&context, value).into_bytes();
    assert!(sealed.iter().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(byte)));
    assert_eq!(during.open_text(&context, &sealed).as_deref(), Some(value));
    assert_eq!(after.open_text(&context, &sealed), None);
    assert_eq!(before.open_text(&other, &sealed).is_some(), other == context);
    assert_eq!(before.open_text(&[&context.concat()], &sealed).is_some(), context.len() == 1);
    assert_eq!(before.open_text(&context, value), None);
    assert_eq!(before.open(&context, value), None);

    let at = usize::from(at) % sealed.len();
    assert_eq!(before.open_text(&context, &sealed[..at]), None);
    assert_eq!(before.open_text(&context, &[&sealed[..], &[flip]].concat()), None);
    let mut changed = sealed;
    changed[at] ^= flip;
    assert_eq!(before.open_text(&context, &changed).is_some(), flip == 0);
});
