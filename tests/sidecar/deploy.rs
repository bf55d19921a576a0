//! The files in `deploy/`, each checked with its own tool. Nothing here starts a container or a unit.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use callward::telemetry::metrics::Metrics;
use serde_json::{Value, json};

use crate::harness::get_launcher_path;

const CALLWARD: &str = env!("CARGO_BIN_EXE_callward");
const VARIABLES: [(&str, &str); 3] =
    [("OWNER", "1000:1000"), ("ISSUER", "https://idp.example.com"), ("REDIS_PASSWORD", "example")];

fn get_deploy_path(file: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("deploy").join(file)
}

fn read_deploy_file(file: &str) -> String {
    fs::read_to_string(get_deploy_path(file)).unwrap()
}

fn build_tool_command(name: &str) -> Command {
    Command::new(get_launcher_path(name))
}

/// Asserts that `command` succeeds, and returns its standard output and standard error.
#[track_caller]
fn run_command(command: &mut Command) -> (String, String) {
    let output = command.envs(VARIABLES).output().expect("tests/run installs this program");
    let (stdout, stderr) = (String::from_utf8(output.stdout).unwrap(), String::from_utf8(output.stderr).unwrap());
    assert!(output.status.success(), "{command:?}\n{stdout}{stderr}");
    (stdout, stderr)
}

fn write_private_file(path: &Path, contents: &str) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, contents).unwrap();
    fs::set_permissions(path, fs::Permissions::from_mode(0o600)).unwrap();
}

fn parse_port(address: &Value) -> Value {
    json!(address.as_str().unwrap().rsplit_once(':').unwrap().1.parse::<u16>().unwrap())
}

#[test]
fn every_configuration_passes_check() {
    for (example, files) in [("compose", "setup"), ("kubernetes", ""), ("systemd", "")] {
        let directory = tempfile::tempdir().unwrap();
        let (config, files) = (directory.path().join("callward.yaml"), directory.path().join(files));
        let pair = rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap();
        write_private_file(&config, &read_deploy_file(&format!("{example}/callward.yaml")));
        write_private_file(&files.join("policy.yaml"), &read_deploy_file("kubernetes/policy.yaml"));
        write_private_file(&files.join("tools.lock"), r#"{"v": 1, "tools": {}}"#);
        write_private_file(&files.join("secret.key"), &hex::encode(rand::random::<[u8; 32]>()));
        write_private_file(&files.join("certs/ca.pem"), &pair.cert.pem());
        write_private_file(&files.join("certs/server.pem"), &pair.cert.pem());
        write_private_file(&files.join("certs/server.key"), &pair.signing_key.serialize_pem());
        run_command(Command::new(CALLWARD).args(["check", "-c"]).arg(config));
    }
}

#[test]
fn dockerfile_uses_the_rust_version_of_the_crate() {
    assert!(read_deploy_file("Dockerfile").contains(concat!("FROM rust:", env!("CARGO_PKG_RUST_VERSION"), "-")));
}

#[test]
fn compose_accepts_its_file_and_publishes_only_on_loopback() {
    let file = get_deploy_path("compose/compose.yaml");
    let (stdout, warnings) =
        run_command(build_tool_command("docker-compose").arg("-f").arg(file).args(["config", "--format", "json"]));
    assert_eq!(warnings, "");
    let project: Value = serde_json::from_str(&stdout).unwrap();
    let services = project["services"].as_object().unwrap().values();
    let ports = services.flat_map(|service| service["ports"].as_array()).flatten();
    let published: Vec<_> = ports.map(|port| json!([port["host_ip"], port["target"]])).collect();
    assert_eq!(published, [json!(["127.0.0.1", 8443]), json!(["127.0.0.1", 16686])]);
}

#[test]
fn kubernetes_resources_build_and_agree_with_the_configuration() {
    let (stdout, warnings) =
        run_command(build_tool_command("kubectl").arg("kustomize").arg(get_deploy_path("kubernetes")));
    assert_eq!(warnings, "");
    let yaml = |text: &str| serde_saphyr::from_str::<Value>(text).unwrap();
    let resources: Vec<_> = stdout.split("\n---\n").map(yaml).collect();
    let resource = |kind: &str| resources.iter().find(|resource| resource["kind"] == kind).unwrap();
    let config = yaml(resource("ConfigMap")["data"]["callward.yaml"].as_str().unwrap());
    let (https, admin) = (parse_port(&config["listen"]), parse_port(&config["admin"]["listen"]));

    let pod = &resource("Deployment")["spec"]["template"];
    let sidecar = &pod["spec"]["containers"][0];
    let ports = json!([{"name": "https", "containerPort": https}, {"name": "admin", "containerPort": admin}]);
    assert_eq!(sidecar["ports"], ports);
    assert_eq!(sidecar["readinessProbe"]["httpGet"], json!({"path": "/readyz", "port": "admin"}));

    let policy = &resource("NetworkPolicy")["spec"];
    assert_eq!(policy["podSelector"]["matchLabels"], pod["metadata"]["labels"]);
    let open: Vec<_> = policy["ingress"].as_array().unwrap().iter().map(|rule| rule["ports"].clone()).collect();
    assert_eq!(open, [json!([{"port": https}]), json!([{"port": admin}])]);

    let sources = pod["spec"]["volumes"][0]["projected"]["sources"].as_array().unwrap();
    let items = sources.iter().flat_map(|source| source["secret"]["items"].as_array()).flatten();
    let mounted: Vec<_> = items.map(|item| &item["path"]).collect();
    let tls = &config["tls"];
    assert_eq!(mounted, [&config["secret_file"], &tls["cert"], &tls["key"], &tls["client_ca"]]);
}

#[test]
fn systemd_unit_is_valid_and_has_a_low_exposure_score() {
    let directory = tempfile::tempdir().unwrap();
    let unit = directory.path().join("callward.service");
    // `verify` requires the programs to exist.
    let text = read_deploy_file("systemd/callward.service").replace("/usr/local/bin/callward", CALLWARD);
    fs::write(&unit, text.replace("/bin/kill", "/bin/true")).unwrap();
    // An unknown key is only a warning.
    let (_, warnings) = run_command(Command::new("systemd-analyze").arg("verify").arg(&unit));
    assert!(!warnings.contains("callward.service"), "{warnings}");
    // The exposure must be at most 2.0 of 10.
    run_command(Command::new("systemd-analyze").args(["security", "--offline=true", "--threshold=20"]).arg(&unit));
}

#[test]
fn logrotate_accepts_its_rules() {
    let directory = tempfile::tempdir().unwrap();
    let rules = directory.path().join("callward");
    write_private_file(
        &rules,
        &read_deploy_file("systemd/logrotate.conf").replace("/var/log/callward", directory.path().to_str().unwrap()),
    );
    let (_, stderr) =
        run_command(Command::new("/usr/sbin/logrotate").args(["--debug", "--state", "/dev/null"]).arg(rules));
    assert!(stderr.contains("Handling 1 logs") && !stderr.contains("error"), "{stderr}");
}

#[test]
fn alert_rules_pass_their_promtool_tests() {
    run_command(
        build_tool_command("promtool").args(["test", "rules"]).arg(get_deploy_path("prometheus/alerts.test.yaml")),
    );
}

#[test]
fn alerts_name_only_metrics_that_exist() {
    // A family with no series yet is not rendered, and only a request creates a series of this one.
    let exported = Metrics::new(true).render() + "# TYPE callward_requests counter";
    let rules = read_deploy_file("prometheus/alerts.yaml");
    let names: Vec<_> =
        regex::Regex::new(r"callward_\w+").unwrap().find_iter(&rules).map(|name| name.as_str()).collect();
    assert!(!names.is_empty());
    for name in names {
        let declared = name.strip_suffix("_total").map_or(format!("{name} gauge"), |name| format!("{name} counter"));
        assert!(exported.contains(&format!("# TYPE {declared}")), "{name} is not in:\n{exported}");
    }
}
