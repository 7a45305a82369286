// The call that the page makes, as code to paste. File and model names are anyone's text, so each
// is quoted for the language that will read it.

const literal = JSON.stringify; // a JSON string is a Python string too
const PART_BYTES = 1024; // room for a file's headers in a form

function shell(text) {
  return /^[\w@%+=:,./-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`;
}

// curl reads ; and , in a name as its own syntax, and - as standard input.
function curlPath(name) {
  if (/^\w[\w.-]*$/.test(name)) return name;
  return `"./${name.replace(/["\\]/g, "\\$&")}"`;
}

// The Python client cuts its photos into requests by itself. For curl we have to.
function requestsOf(files, { max_request_bytes, max_queued_bytes, ...limits }) {
  const mostBytes = Math.min(max_request_bytes, max_queued_bytes);
  const mostFiles = Math.min(limits.max_request_images, limits.max_queued_images);
  const requests = [];
  let room = 0;
  for (const { name, size } of files) {
    if (size + PART_BYTES > room || requests.at(-1).length === mostFiles) {
      requests.push([]);
      room = mostBytes;
    }
    requests.at(-1).push(name);
    room -= size + PART_BYTES;
  }
  return requests;
}

export function curl({ files, server, ...call }) {
  return requestsOf(files, server.limits).map((names) => oneCurl(names, call)).join("\n");
}

function oneCurl(names, { parameters, locked }) {
  const { model, ...options } = parameters;
  const lines = [
    `curl ${shell(new URL("v1/detect", location.href).href)} -w '\\n'`,
    ...(locked ? ['-H "Authorization: Bearer $SSDSERVE_TOKEN"'] : []),
    ...names.map((name) => `-F ${shell(`image=@${curlPath(name)}`)}`),
    `${/^[\w.-]+$/.test(model) ? "-F" : "--form-string"} ${shell(`model=${model}`)}`,
    ...Object.entries(options).map(([name, value]) => `-F ${name}=${value}`),
  ];
  return lines.join(" \\\n  ");
}

export function python({ files, parameters, locked, server }) {
  const security = [
    ...(location.protocol === "https:" ? ["tls=True"] : []),
    ...(locked ? ['token=os.environ["SSDSERVE_TOKEN"]'] : []),
  ].join(", ");
  const { model, min_score, max_detections, tiles } = parameters;
  return [
    ...(locked ? ["import os"] : []),
    "import ssdserve",
    "",
    `address = ${literal(`${location.hostname}:${server.grpc_port}`)}`,
    ...(security ? [`security = ssdserve.Security(${security})`] : []),
    `with ssdserve.Client(address${security ? ", security" : ""}) as client:`,
    "    results = client.detect(",
    ...list(files.map(({ name }) => literal(name))).map((line) => `        ${line}`),
    `        model=${literal(model)},`,
    `        min_score=${min_score},`,
    ...(max_detections ? [`        max_detections=${max_detections},`] : []),
    ...(tiles ? [`        tiles=(${tiles.replace("x", ", ")}),`] : []),
    "    )",
    "for result in results:",
    "    print(result.to_dict())",
  ].join("\n");
}

function list(items) {
  return items.length === 1 ? [`[${items[0]}],`] : ["[", ...items.map((i) => `    ${i},`), "],"];
}
