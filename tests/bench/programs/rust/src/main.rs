//! The Rust client's part in the benchmark: for each line `SIZE MICROSECONDS`, it makes requests
//! for that long, and prints the nanoseconds that each took.

use std::error::Error;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use tensorlease::{Client, Layout, Lease};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<ExitCode> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let socket = match &arguments[..] {
        [contender, socket, ..] if contender == "lease" => socket,
        _ => {
            eprintln!("usage: bench lease SOCKET");
            return Ok(ExitCode::from(2));
        }
    };
    let client = Client::builder().socket(socket).connect().await?;
    let model = client.model("probe").await?;
    let mut kept: Option<(usize, Lease)> = None;
    let mut values = (1..=u8::MAX).cycle();
    while let Some(line) = tokio::task::spawn_blocking(|| std::io::stdin().lines().next()).await? {
        let line = line?;
        let (size, micros) = line.split_once(' ').ok_or("expected SIZE MICROSECONDS")?;
        let (size, length) = (size.parse()?, Duration::from_micros(micros.parse()?));
        let mut lease = match kept.take().filter(|(last, _)| *last == size) {
            Some((_, lease)) => lease,
            None => model.lease(&Layout::new().shape("DATA", &[size])).await?,
        };
        println!(
            "{}",
            turn(&mut lease, size, length, &mut values).await?.join(" ")
        );
        kept = Some((size, lease));
    }
    Ok(ExitCode::SUCCESS)
}

async fn turn(
    lease: &mut Lease,
    size: usize,
    length: Duration,
    values: &mut impl Iterator<Item = u8>,
) -> Result<Vec<String>> {
    let end = Instant::now() + length;
    let mut times = Vec::new();
    for value in values {
        let start = Instant::now();
        lease.input::<u8>("DATA").await?.fill(value);
        let sum = lease.infer().await?["SUM"].values::<i64>()?[0];
        times.push(start.elapsed().as_nanos().to_string());
        if sum != i64::try_from(size)? + 3 * i64::from(value) {
            return Err(format!("wrong sum {sum} of {size} bytes of {value}").into());
        }
        if Instant::now() >= end {
            break;
        }
    }
    Ok(times)
}
