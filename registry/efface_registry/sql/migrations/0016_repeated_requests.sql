-- For a repeated forget in a tenant with stores that are purged by subject: the position of the
-- request whose fence it replaced.
ALTER TABLE efface.requests ADD previous_position bigint;
