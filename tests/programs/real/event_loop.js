// The steps of check.py, with Node's thread pool and timers.
const fs = require("fs");
const pbkdf2 = require("util").promisify(require("crypto").pbkdf2);
const sleep = (milliseconds) => new Promise((wake) => setTimeout(wake, milliseconds));

async function work(state) {
  const keys = await Promise.all(["a", "b", "c"].map((salt) => pbkdf2(state, salt, 5000, 8, "sha256")));
  await sleep(1);
  return Buffer.concat(keys).toString("hex");
}

(async () => {
  let state = "1";
  for (let step = 0; step < 12; step++) {
    const result = await work(state);
    if (step == 3) fs.writeFileSync("ready", "");
    while (step == 3 && !fs.existsSync("go")) if ((await work(state)) != result) process.exit(1);
    if (step == 8) fs.writeFileSync("overran", "");
    while (step == 8 && !fs.existsSync("end")) await sleep(3);
    console.log(step, (state = result));
  }
})();
