package once

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"github.com/dlock/dlock"
	"github.com/dlock/dlock/internal/onceopt"
)

const (
	namePrefix    = "dlock.once."
	formatVersion = 1
)

// lockName returns the name of a key's lock and record. The prefix keeps it apart
// from the program's own locks. It stays readable unless that makes it too long,
// and the separator tells the two forms apart.
func lockName(kind, key string) string {
	if name := namePrefix + kind + ":" + key; len(name) <= onceopt.MaxKey {
		return name
	}
	return fmt.Sprintf("%s%s#%x", namePrefix, kind, sha256.Sum256([]byte(key)))
}

// A record is all that is known of a key or a job. It is stored as one line of
// JSON, followed by the value's own bytes. The zero record has had no attempt.
type record struct {
	Version int `json:"v"`

	// For a key.
	Attempts    int    `json:"attempts,omitempty"`
	Fingerprint []byte `json:"fingerprint,omitempty"`
	Done        bool   `json:"done,omitempty"`
	Pending     bool   `json:"pending,omitempty"` // the result may not be replayed yet: see job.finish
	value       []byte

	// For a job.
	Tick       time.Time    `json:"tick,omitzero"`        // the latest that was done
	Unfinished []unfinished `json:"unfinished,omitempty"` // later ones, in order
	Forgotten  time.Time    `json:"forgotten,omitzero"`   // the latest that Unfinished had no room for
}

func (r record) encode() ([]byte, error) {
	r.Version = formatVersion
	line, err := json.Marshal(r)
	return append(append(line, '\n'), r.value...), err
}

// readRecord refuses what it cannot understand: to take that for no record would
// run the work again.
func readRecord(ctx context.Context, c *dlock.Client, name string) (record, error) {
	stored, err := c.Get(ctx, name)
	if errors.Is(err, dlock.ErrNoRecord) {
		return record{}, nil
	} else if err != nil {
		return record{}, err
	}
	var r record
	line, value, _ := bytes.Cut(stored.Value, []byte{'\n'})
	if err := json.Unmarshal(line, &r); err != nil || r.Version != formatVersion {
		return record{}, fmt.Errorf("once: the record of %q is not in format %d: another program or a later release wrote it", name, formatVersion)
	}
	if len(value) > 0 {
		r.value = value
	}
	return r, nil
}
