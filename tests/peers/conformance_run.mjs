// Runs the official conformance suite and prints its counts as JSON: conformance_run.mjs URL REVISION
import { spawnSync } from "node:child_process";
import { mkdtempSync, readdirSync, readFileSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { fileURLToPath } from "node:url";

const [url, revision] = process.argv.slice(2);
if (!revision) throw new Error("usage: conformance_run.mjs URL REVISION");
const resolveSuitePath = (path) => fileURLToPath(import.meta.resolve(`@modelcontextprotocol/conformance/${path}`));

function readScoredScenarios() {
  const requirements = readFileSync(resolveSuitePath(`requirements/${revision}.yaml`), "utf8");
  return requirements.match(/^server:\n((?: +- .+\n)+)/m)[1].match(/(?<=- ).+/g);
}

/** Returns each scenario's checks by the scenario's name. */
function runSuite() {
  const outputDirectory = mkdtempSync(join(tmpdir(), "conformance-"));
  try {
    const script = resolveSuitePath("dist/index.js");
    const args = [script, "server", "--url", url, "--requirements", revision, "-o", outputDirectory];
    const run = spawnSync(process.execPath, args, { encoding: "utf8", timeout: 300_000, maxBuffer: 1 << 26 });
    if (run.error) throw run.error;
    const subdirectories = readdirSync(outputDirectory).sort();
    if (subdirectories.length === 0) throw new Error(`the suite ran no scenario: ${run.stderr}`);
    return subdirectories.map((subdirectory) => [
      subdirectory.match(/^server-(.+)-\d{4}-\d\d-\d\dT/)[1],
      JSON.parse(readFileSync(join(outputDirectory, subdirectory, "checks.json"))),
    ]);
  } finally {
    rmSync(outputDirectory, { recursive: true });
  }
}

function countChecks(checks) {
  const countStatus = (status) => checks.filter((check) => check.status === status).length;
  return { passed: countStatus("SUCCESS"), failed: countStatus("FAILURE"), warnings: countStatus("WARNING") };
}

const scored = readScoredScenarios();
const results = runSuite();
const scenarios = Object.fromEntries(
  results.map(([name, checks]) => [name, { scored: scored.includes(name), ...countChecks(checks) }]),
);
const problems = results.flatMap(([scenario, checks]) =>
  checks
    .filter(({ status }) => status === "FAILURE" || status === "WARNING")
    .map(({ id, status, errorMessage }) => ({ scenario, check: id, status, message: errorMessage })),
);
const totals = {
  ...countChecks(results.flatMap(([, checks]) => checks)),
  scored_scenarios: scored.length,
  scored_scenarios_passed: scored.filter((name) => scenarios[name]?.failed === 0).length,
};
console.log(JSON.stringify({ totals, scenarios, problems }));
