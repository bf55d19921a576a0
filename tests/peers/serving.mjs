// Start-up and shutdown of the Node test servers.

/** Prints the port of a listening server, and ends the process when standard input closes. */
export function announcePort(server) {
  console.log(`listening on ${server.address().port}`);
  process.stdin.on("end", () => process.exit(0)).resume();
}
