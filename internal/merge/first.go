package merge

import "context"

// GoFirst is to Go what DoFirst is to Do.
func (l *Lane[Req, Res]) GoFirst(ctx context.Context, req Req, done func(Res, error)) {
	if l.push(&Call[Req, Res]{Req: req, ctx: ctx, done: done}, &l.first) {
		l.resume()
	}
}
