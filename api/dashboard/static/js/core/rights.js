// What to offer the user. The service decides for itself what to allow.

export const me = { name: null, role: "viewer" };

export const isAdmin = () => me.role === "admin";
export const maySubmit = () => me.role !== "viewer";
export const mayReadLogs = (job) => isAdmin() || me.may_read_logs || job.owner === me.name;
export const maySteer = (job) => isAdmin() || (maySubmit() && job.owner === me.name);
