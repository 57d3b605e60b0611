package redisnode

import (
	"strconv"
	"strings"
	"time"

	"github.com/dlock/dlock/backend"
)

// A form is the text that the entries of a client's like tickets share. Encoding
// each anew would cost as much as all the rest of taking a lock.
type form struct {
	mode    backend.Mode
	permits int
	owner   backend.Owner

	beforeID, beforeSince string
}

func (c *Config) formOf(t *backend.Ticket) *form {
	if f := c.lastForm.Load(); f != nil && f.mode == t.Mode && f.permits == t.Permits && f.owner == t.Owner {
		return f
	}
	kind := string(t.Mode)
	if t.Mode == backend.Permit {
		kind += ":" + strconv.Itoa(t.Permits)
	}
	// The ID is the first text of a ticket, and the time its last.
	head, tail, _ := strings.Cut(string(backend.Ticket{ID: "@", Mode: t.Mode, Permits: t.Permits, Owner: t.Owner}.Encode()), "@")
	f := &form{t.Mode, t.Permits, t.Owner, " " + kind + " " + c.client + " " + head, strings.TrimSuffix(tail, time.Time{}.Format(time.RFC3339)+`"}`)}
	c.lastForm.Store(f)
	return f
}

// Entry returns the stored form of a ticket that this client is about to queue,
// from after its token. The script writes what goes before.
func (c *Config) Entry(t *backend.Ticket, attempt int) string {
	f, since := c.formOf(t), t.Since.UTC().AppendFormat(make([]byte, 0, 40), time.RFC3339Nano)
	return " " + strconv.Itoa(attempt) + f.beforeID + t.ID + f.beforeSince + string(since) + `"}`
}
