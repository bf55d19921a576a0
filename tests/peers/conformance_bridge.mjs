// Adds a client certificate and a token to plain HTTP, because the conformance runner can send neither.
import { readFileSync } from "node:fs";
import { createServer } from "node:http";
import { Agent, request } from "node:https";
import { isIP } from "node:net";
import { pipeline } from "node:stream";
import { parseArgs } from "node:util";
import { announcePort } from "./serving.mjs";

const required = ["url", "ca", "cert", "key", "token"];
const options = Object.fromEntries([...required, "origin"].map((name) => [name, { type: "string" }]));
const { values: args } = parseArgs({ options });
if (required.some((name) => !args[name])) throw new Error(`required options: --${required.join(" --")}`);

const target = new URL(args.url);
const agent = new Agent({
  ca: readFileSync(args.ca),
  cert: readFileSync(args.cert),
  key: readFileSync(args.key),
  // Node would take the TLS name from the Host header, which the suite sets to other values.
  servername: isIP(target.hostname) ? "" : target.hostname,
});

const HOP_BY_HOP = new Set(["connection", "keep-alive", "transfer-encoding"]);
/** Filters the raw header list, because the suite tests the letter case of header names. */
const removeHopByHop = (raw) =>
  raw.filter((_, index) => !HOP_BY_HOP.has(raw[index - (index % 2)].toLowerCase()));

const server = createServer((incoming, outgoing) => {
  const headers = removeHopByHop(incoming.rawHeaders);
  headers.push("Authorization", `Bearer ${args.token}`);
  // The suite expects its own origin to be allowed, but this port is not known when the target is configured.
  const origin = headers.findIndex((name, index) => index % 2 === 0 && name.toLowerCase() === "origin");
  if (args.origin && origin >= 0 && headers[origin + 1] === `http://127.0.0.1:${server.address().port}`) {
    headers[origin + 1] = args.origin;
  }

  const upstream = request(target, { method: incoming.method, headers, agent }, (reply) => {
    outgoing.writeHead(reply.statusCode, removeHopByHop(reply.rawHeaders)).flushHeaders();
    pipeline(reply, outgoing, () => {});
  });
  upstream.on("error", (error) => {
    if (outgoing.destroyed) return;
    // The bridge sends no error status of its own, because the suite would attribute it to the target.
    console.error(`bridge: ${error.message}`);
    outgoing.destroy();
  });
  outgoing.on("close", () => upstream.destroy());
  incoming.pipe(upstream);
});
server.listen(0, "127.0.0.1", () => announcePort(server));
