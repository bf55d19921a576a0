//! The load generator and the tool server for the benchmarks, on loopback. Files are read from the current directory.

mod load;
mod server;
mod tokens;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["serve", port] => server::serve_http(port.parse()?).await,
        ["stdio"] => server::serve_stdio(),
        ["load"] => load::run_load(serde_json::from_reader(std::io::stdin())?).await,
        ["tokens", algorithm, count, claims] => {
            tokens::print_tokens(algorithm, count.parse()?, serde_json::from_str(claims)?)
        }
        _ => Err("usage: driver serve PORT | stdio | load < PLAN | tokens RS256|EdDSA COUNT CLAIMS".into()),
    }
}
