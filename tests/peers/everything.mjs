// Starts npm's server-everything, unmodified, over Streamable HTTP.
import { Server } from "node:http";
import { announcePort } from "./serving.mjs";

// The server has no setting for the address, and would listen on every interface.
const listen = Server.prototype.listen;
Server.prototype.listen = function () {
  return listen.call(this, 0, "127.0.0.1", () => announcePort(this));
};
// The server logs each request to standard output, which would fill the pipe: tests read only the first line.
const log = console.log;
console.log = (line) => String(line).startsWith("listening on ") && log(line);
// One of its tools fetches any URL; an allow-list that names no real host turns that off.
process.env.GZIP_ALLOWED_DOMAINS = "none.invalid";

process.argv[2] = "streamableHttp";
await import("@modelcontextprotocol/server-everything/dist/index.js");
