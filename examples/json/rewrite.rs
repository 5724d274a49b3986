//! The work: parse JSON, rename its keys to snake case, drop its nulls, and write it out again.

use std::sync::atomic::{AtomicUsize, Ordering};

use serde_json::{Value, json};

/// Rewrites each document, on `threads` threads, and hands `done` its index and the result.
pub(crate) fn rewrite_all(
    documents: &[&str],
    threads: usize,
    done: impl Fn(usize, serde_json::Result<String>) + Sync,
) {
    let next = AtomicUsize::new(0);
    let work = || {
        loop {
            let index = next.fetch_add(1, Ordering::Relaxed);
            let Some(document) = documents.get(index) else { return };
            done(index, serde_json::from_str(document).and_then(|value| serde_json::to_string(&tidy(value))));
        }
    };
    std::thread::scope(|scope| (0..threads).for_each(|_| drop(scope.spawn(work))));
}

fn tidy(value: Value) -> Value {
    match value {
        Value::Array(items) => items.into_iter().map(tidy).collect(),
        Value::Object(fields) => {
            let present = fields.into_iter().filter(|(_, value)| !value.is_null());
            present.map(|(key, value)| (snake_case(&key), tidy(value))).collect()
        }
        other => other,
    }
}

fn snake_case(key: &str) -> String {
    let mut snake = String::new();
    for letter in key.chars() {
        if letter.is_ascii_uppercase() && !snake.is_empty() {
            snake.push('_');
        }
        snake.push(letter.to_ascii_lowercase());
    }
    snake
}

/// A made-up log of `requests` requests to a model server, of about 500 bytes each.
pub(crate) fn sample(requests: usize) -> String {
    let mut rng = fastrand::Rng::with_seed(1);
    let word = |rng: &mut fastrand::Rng, longest| {
        (0..rng.usize(1..longest)).map(|_| rng.lowercase()).collect::<String>()
    };
    let mut text = String::from("[");
    for id in 0..requests {
        let spans: Vec<_> = (0..rng.u8(..5))
            .map(|_| json!({"spanName": word(&mut rng, 24), "micros": rng.u16(..)}))
            .collect();
        let request = json!({
            "requestId": id,
            "modelName": word(&mut rng, 20),
            "promptText": word(&mut rng, 400),
            "tokenIds": (0..rng.u8(..30)).map(|_| rng.u16(..)).collect::<Vec<_>>(),
            "errorText": (rng.u8(..10) == 0).then(|| word(&mut rng, 80)),
            "traceSpans": spans,
        });
        text += if id == 0 { "" } else { "," };
        text += &request.to_string();
    }
    text + "]"
}
