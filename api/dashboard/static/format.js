// Turns numbers, times and ids into text.

export const number = (value) =>
  value?.toLocaleString("en", { maximumFractionDigits: value < 10 ? 2 : 0 }) ?? "";

export const percent = (share) => share.toLocaleString("en", { style: "percent", maximumFractionDigits: 1 });

export const time = (seconds) =>
  seconds && new Date(1000 * seconds).toLocaleString([], { dateStyle: "short", timeStyle: "medium" });

export const timeOfDay = (seconds) => new Date(1000 * seconds).toLocaleTimeString([], { timeStyle: "short" });

export function duration(seconds) {
  if (typeof seconds !== "number") return "";
  const [size, unit] = seconds >= 7200 ? [3600, "h"] : seconds >= 120 ? [60, "min"] : [1, "s"];
  return `${number(Math.max(0, seconds) / size)} ${unit}`;
}

export const shortId = (id) => `${id.split("_")[0]}_…${id.slice(-8)}`;
