// Copied beside node_modules and preloaded by bin/node, so that a script anywhere can import those packages.
import { registerHooks } from "node:module";

registerHooks({
  resolve(specifier, context, next) {
    const isPackage = !/^[./#]|:/.test(specifier);
    const isTestScript = !context.parentURL?.includes("/node_modules/");
    return next(specifier, isPackage && isTestScript ? { ...context, parentURL: import.meta.url } : context);
  },
});
