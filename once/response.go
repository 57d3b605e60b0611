package once

import (
	"bufio"
	"bytes"
	"encoding/gob"
	"fmt"
	"maps"
	"net"
	"net/http"
	"slices"
	"strings"
)

// maxResponse bounds an encoded response, and leaves room for the record's first line.
const maxResponse = 255 << 10

// A response is what a retry is sent. Its fields' names are part of the stored format.
// That is gob, because a header's bytes need not be UTF-8, as JSON's must.
type response struct {
	Status int
	// Header and Trailer have what the handler changed before and after it set the
	// status. What outer handlers set, such as a request ID, they set anew for a retry.
	Header, Trailer http.Header
	Body            []byte
	// TooLarge means that only the status was kept.
	TooLarge bool
}

func (r response) encode() ([]byte, error) {
	var b bytes.Buffer
	err := gob.NewEncoder(&b).Encode(r)
	return b.Bytes(), err
}

func decodeResponse(data []byte) (r response, err error) {
	err = gob.NewDecoder(bytes.NewReader(data)).Decode(&r)
	return r, err
}

func (r response) send(w http.ResponseWriter) {
	w.Header().Set("Idempotent-Replayed", "true")
	if r.TooLarge {
		refuse(w, http.StatusGone, fmt.Sprintf("The request with this Idempotency-Key was processed, with status %d, but its response was too large to keep.", r.Status))
		return
	}
	maps.Copy(w.Header(), r.Header)
	w.WriteHeader(r.Status)
	_, _ = w.Write(r.Body)
	maps.Copy(w.Header(), r.Trailer)
}

// A recorder is the ResponseWriter of an attempt. It holds the response back, so that
// a caller who has it can count on a replay, until the handler flushes or outgrows a
// record. From then on it streams.
type recorder struct {
	w http.ResponseWriter

	inherited http.Header // as outer handlers left it
	header    http.Header // the handler's
	committed http.Header // the handler's, when it set the status
	status    int         // 0 until then
	body      []byte      // all that was written, unless tooLarge
	tooLarge  bool
	streaming bool
}

func newRecorder(w http.ResponseWriter) *recorder {
	return &recorder{w: w, inherited: w.Header().Clone(), header: w.Header().Clone()}
}

func (r *recorder) Header() http.Header { return r.header }

// WriteHeader drops informational responses, which are only hints.
func (r *recorder) WriteHeader(status int) {
	switch {
	case r.status != 0:
	case status < 100 || status > 999: // as net/http would, but before it is recorded
		panic(fmt.Sprintf("once: invalid WriteHeader code %d", status))
	case status >= 200:
		r.status, r.committed = status, r.header.Clone()
	}
}

// Write hides a client that has hung up for as long as the response can be recorded,
// or the handler would stop and leave half of one to be replayed.
func (r *recorder) Write(p []byte) (int, error) {
	r.WriteHeader(http.StatusOK)
	if r.tooLarge || len(r.body)+len(p) > maxResponse {
		r.stream()
		r.tooLarge, r.body = true, nil
		return r.w.Write(p)
	}
	r.body = append(r.body, p...)
	if r.streaming {
		_, _ = r.w.Write(p)
	}
	return len(p), nil
}

func (r *recorder) Flush() {
	r.WriteHeader(http.StatusOK)
	r.stream()
	_ = http.NewResponseController(r.w).Flush()
}

// Hijack refuses, because what is written to a bare connection cannot be replayed.
func (r *recorder) Hijack() (net.Conn, *bufio.ReadWriter, error) {
	return nil, nil, fmt.Errorf("once: a request with an Idempotency-Key cannot be hijacked: %w", http.ErrNotSupported)
}

// Unwrap lets an [http.ResponseController] set deadlines.
func (r *recorder) Unwrap() http.ResponseWriter { return r.w }

// stream sends what has been held back.
func (r *recorder) stream() {
	if r.streaming {
		return
	}
	r.streaming = true
	maps.Copy(r.w.Header(), changes(r.inherited, r.committed))
	r.w.WriteHeader(r.status)
	if len(r.body) > 0 {
		_, _ = r.w.Write(r.body)
	}
}

// send completes the first caller's response.
func (r *recorder) send() {
	r.stream()
	maps.Copy(r.w.Header(), changes(r.committed, r.header))
}

// finish returns what to record, once the handler has returned.
func (r *recorder) finish() ([]byte, error) {
	r.WriteHeader(http.StatusOK)
	switch s := r.status; {
	case s >= 500, s == http.StatusRequestTimeout, s == http.StatusTooEarly, s == http.StatusTooManyRequests:
		return nil, errTryAgain
	case !r.tooLarge:
		data, err := response{
			Status: s, Body: r.body,
			Header:  withoutCookies(changes(r.inherited, r.committed)),
			Trailer: withoutCookies(changes(r.committed, r.header)),
		}.encode()
		if len(data) <= maxResponse {
			return data, err
		}
	}
	// The work is done, and must not be done again for want of room.
	return response{Status: r.status, TooLarge: true}.encode()
}

// changes returns the fields that differ. One that was deleted has no values, which
// net/http does not send.
func changes(before, after http.Header) http.Header {
	changed := http.Header{}
	for name := range before {
		if _, ok := after[name]; !ok {
			changed[name] = nil
		}
	}
	for name, values := range after {
		if old, ok := before[name]; !ok || !slices.Equal(old, values) {
			changed[name] = values
		}
	}
	return changed
}

// withoutCookies keeps sessions out of the store, and keeps a late replay from
// setting a cookie back to an old value.
func withoutCookies(h http.Header) http.Header {
	maps.DeleteFunc(h, func(name string, _ []string) bool {
		return strings.EqualFold(strings.TrimPrefix(name, http.TrailerPrefix), "Set-Cookie")
	})
	return h
}
