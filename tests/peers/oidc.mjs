// npm's oidc-provider, set up to issue JWT access tokens for the given resources. See README.md.
import { generateKeyPairSync, randomUUID, X509Certificate } from "node:crypto";
import { once } from "node:events";
import { createServer } from "node:http";
import { parseArgs } from "node:util";
import Provider, { errors } from "oidc-provider";
import { announcePort } from "./serving.mjs";

const { values: args } = parseArgs({
  options: {
    resource: { type: "string", multiple: true },
    scope: { type: "string", multiple: true, default: [] },
    ttl: { type: "string", default: "300" },
  },
});
if (!args.resource) throw new Error("usage: oidc.mjs --resource URL... [--scope SCOPE]... [--ttl SECONDS]");
// The provider logs notices to standard output, whose first line must contain the port.
console.info = console.error;

const noBrowser = { redirect_uris: [], response_types: [] };
const device = {
  ...noBrowser,
  token_endpoint_auth_method: "none",
  grant_types: ["urn:ietf:params:oauth:grant-type:device_code", "refresh_token"],
};
const machine = { ...noBrowser, client_secret: "test-secret", grant_types: ["client_credentials"] };
const bound = { tls_client_certificate_bound_access_tokens: true };

const signingKey = generateKeyPairSync("rsa", { modulusLength: 2048 }).privateKey.export({ format: "jwk" });
const hour = 3600;
const ttl = Number(args.ttl);

// The issuer URL contains the port, so the socket is bound before the provider is created.
const server = createServer().listen(0, "127.0.0.1");
await once(server, "listening");

const provider = new Provider(`http://127.0.0.1:${server.address().port}`, {
  clients: [
    { client_id: "device", ...device },
    { client_id: "device-bound", ...device, ...bound },
    { client_id: "machine", ...machine },
    { client_id: "machine-bound", ...machine, ...bound },
  ],
  jwks: { keys: [signingKey] },
  cookies: { keys: [randomUUID()] },
  findAccount: (_context, sub) => ({ accountId: sub, claims: () => ({ sub }) }),
  issueRefreshToken: (_context, client) => client.grantTypeAllowed("refresh_token"),
  rotateRefreshToken: true,
  ttl: {
    AccessToken: ttl,
    ClientCredentials: ttl,
    DeviceCode: 600,
    Grant: hour,
    IdToken: hour,
    Interaction: hour,
    RefreshToken: hour,
    Session: hour,
  },
  features: {
    clientCredentials: { enabled: true },
    deviceFlow: { enabled: true },
    mTLS: {
      enabled: true,
      certificateBoundAccessTokens: true,
      // The header simulates a proxy that terminates TLS.
      getCertificate(context) {
        const der = context.get("x-client-certificate");
        return der ? new X509Certificate(Buffer.from(der, "base64")) : undefined;
      },
    },
    resourceIndicators: {
      enabled: true,
      getResourceServerInfo(_context, resource) {
        if (!args.resource.includes(resource)) throw new errors.InvalidTarget();
        return { audience: resource, scope: args.scope.join(" "), accessTokenFormat: "jwt" };
      },
    },
  },
});

server.on("request", provider.callback());
announcePort(server);
