// Runs a plan from standard input on one session of the official TypeScript SDK: client.mjs 1|2. See README.md.
import { readFileSync } from "node:fs";
import { json } from "node:stream/consumers";
import { setTimeout as sleep } from "node:timers/promises";
import { Agent, fetch } from "undici";

const MODES = { legacy: "legacy", auto: "auto", modern: { pin: "2026-07-28" } };

const SDKS = {
  async 1(negotiation_mode) {
    if (negotiation_mode !== "legacy") throw new Error("SDK 1 supports only session-based revisions");
    const types = await import("@modelcontextprotocol/sdk/types.js");
    return {
      ...(await import("@modelcontextprotocol/sdk/client/index.js")),
      ...(await import("@modelcontextprotocol/sdk/client/streamableHttp.js")),
      ...(await import("@modelcontextprotocol/sdk/client/stdio.js")),
      options: {},
      requests: { elicitation: types.ElicitRequestSchema, sampling: types.CreateMessageRequestSchema },
      call: (client, params, options) => client.callTool(params, undefined, options),
    };
  },
  async 2(negotiation_mode) {
    return {
      ...(await import("@modelcontextprotocol/client")),
      ...(await import("@modelcontextprotocol/client/stdio")),
      options: { versionNegotiation: { mode: MODES[negotiation_mode] } },
      requests: { elicitation: "elicitation/create", sampling: "sampling/createMessage" },
      call: (client, params, options) => client.callTool(params, options),
    };
  },
};

const CLIENT_RESPONSES = {
  elicitation: { action: "accept", content: { name: "test" } },
  sampling: { role: "assistant", model: "test", content: { type: "text", text: "sampled text" } },
};

const plan = await json(process.stdin);
const sdk = await SDKS[process.argv[2]](plan.negotiation_mode ?? "legacy");
const options = { timeout: (plan.timeout ?? 30) * 1000 };

function createTransport() {
  if (plan.command) {
    const [command, ...args] = plan.command;
    return new sdk.StdioClientTransport({ command, args, env: process.env });
  }
  const readPem = (path) => (path ? readFileSync(path) : undefined);
  const connect = { ca: readPem(plan.ca), cert: readPem(plan.cert), key: readPem(plan.key) };
  const dispatcher = new Agent({ connect });
  return new sdk.StreamableHTTPClientTransport(new URL(plan.url), {
    requestInit: { headers: plan.token ? { Authorization: `Bearer ${plan.token}` } : {} },
    fetch: (url, init) => fetch(url, { ...init, dispatcher }),
  });
}

function describeError(error) {
  // SDK 1 puts an HTTP status in `code`; SDK 2 has `status`, and a string in `code` for its own errors.
  const statusInCode = sdk.StreamableHTTPError && error instanceof sdk.StreamableHTTPError;
  return {
    code: !statusInCode && Number.isInteger(error.code) ? error.code : null,
    message: error.cause?.message ? `${error.message}: ${error.cause.message}` : error.message,
    data: error.data ?? null,
    http_status: (statusInCode ? error.code : error.status) ?? null,
  };
}

async function listAllPages(method, key) {
  let result = await client[method](undefined, options);
  while (result.nextCursor !== undefined) {
    const page = await client[method]({ cursor: result.nextCursor }, options);
    result = { ...page, [key]: [...result[key], ...page[key]] };
  }
  return result;
}

const OPERATIONS = {
  list_tools: () => listAllPages("listTools", "tools"),
  list_resources: () => listAllPages("listResources", "resources"),
  list_prompts: () => listAllPages("listPrompts", "prompts"),
  call(step, outcome) {
    const onprogress = ({ progress, total = null, message = null }) =>
      outcome.progress.push({ progress, total, message });
    return sdk.call(client, { name: step.name, arguments: step.arguments ?? {} }, { ...options, onprogress });
  },
  read_resource: ({ uri }) => client.readResource({ uri }, options),
  get_prompt: (step) => client.getPrompt({ name: step.name, arguments: step.arguments }, options),
  complete: ({ ref, argument }) => client.complete({ ref, argument }, options),
  sleep: ({ seconds }) => sleep(seconds * 1000, {}),
};

const outcomes = [];
const capabilities = Object.fromEntries((plan.capabilities ?? []).map((name) => [name, {}]));
const client = new sdk.Client({ name: "callward-tests", version: "1" }, { capabilities, ...sdk.options });
for (const name of Object.keys(capabilities)) {
  client.setRequestHandler(sdk.requests[name], () => {
    outcomes.at(-1)?.used_capabilities.push(name);
    return CLIENT_RESPONSES[name];
  });
}

const transport = createTransport();
// SDK 1 passes the negotiated version only to its transport, and the stdio transport does not store it.
transport.setProtocolVersion ??= (version) => (transport.protocolVersion = version);
const connectError = await client.connect(transport, options).then(() => null, describeError);
const version = connectError ? null : (client.getNegotiatedProtocolVersion?.() ?? transport.protocolVersion);

for (const step of plan.steps) {
  if (!OPERATIONS[step.op]) throw new Error(`unknown op ${step.op}`);
  const outcome = { op: step.op, protocol_version: version, progress: [], used_capabilities: [] };
  outcomes.push(outcome);
  try {
    if (connectError) outcome.error = connectError;
    else outcome.result = await OPERATIONS[step.op](step, outcome);
  } catch (error) {
    outcome.error = describeError(error);
  }
}

await new Promise((resolve) => process.stdout.write(`${JSON.stringify(outcomes)}\n`, resolve));
// The outcomes are already printed, so a failure or timeout of session termination is ignored.
await Promise.race([transport.terminateSession?.().catch(() => {}), sleep(5000)]);
await client.close();
process.exit(0);
